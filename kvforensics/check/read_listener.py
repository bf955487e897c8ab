"""What the checker tells the guard as it goes. A finding is not enough, as one's own tainted KV makes none."""


class ReadListener:
    """Each call names the first position concerned, and an event from which on the request's reads are."""

    def on_bad_read(self, request: int, position: int, seq: int) -> None:
        """It read wrong or tainted KV, in a step whose output the engine uses."""

    def on_changed_kv(self, request: int, position: int, seq: int) -> None:
        """KV that it was reading turned wrong at some time after that event."""

    def on_unverified(self, request: int, position: int, seq: int) -> None:
        pass
