"""Faults in how SGLang identifies an image."""

from sglang.srt.managers.scheduler import Scheduler


def colliding_hashes(pairs):
    """Each pair is a reader and a writer. The reader's image gets the hash of the writer's."""
    identities = {}
    handle = Scheduler.handle_generate_request

    def colliding(self, request, **options):
        if request.mm_inputs:
            item = request.mm_inputs.mm_items[0]
            item.set_pad_value()
            identities[request.rid] = item.identity
            if writer := dict(pairs).get(request.rid):
                item.set_identity(identities[writer])
                request.mm_inputs.padded_input_ids = None
        return handle(self, request, **options)

    Scheduler.handle_generate_request = colliding
