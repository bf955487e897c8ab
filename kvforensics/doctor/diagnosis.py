"""Doctor's result, and the checks that are the same for every engine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.version import InvalidVersion, Version

from kvforensics.doctor import known_names
from kvforensics.doctor.command_line import CommandLine
from kvforensics.doctor.host import NVIDIA_GPUS
from kvforensics.doctor.leaks import ApplyingLeak, Leak, published_leaks
from kvforensics.doctor.model_config import ModelConfig
from kvforensics.doctor.settings import EngineSettings, is_on
from kvforensics.engines.modes import Mode, Setup, Support
from kvforensics.errors import BadInput


@dataclass
class Diagnosis:
    leaks: list[ApplyingLeak] = field(default_factory=list)
    open_leaks: list[ApplyingLeak] = field(default_factory=list)  # they depend on the model, which is not known
    hazards: list[str] = field(default_factory=list)
    not_recorded: list[str] = field(default_factory=list)
    never_clean: list[str] = field(default_factory=list)
    verified: list[str] = field(default_factory=list)  # the modes in use, and how each was tested
    unchecked: list[str] = field(default_factory=list)  # in use, but nobody has checked what it does to the cache
    missing: list[str] = field(default_factory=list)  # what the input lacks for a verdict
    unknown: list[str] = field(default_factory=list)  # what it lacks for a hazard
    assumed: list[str] = field(default_factory=list)
    unguarded: list[str] = field(default_factory=list)  # recorded, but not waited for or not held by the guard
    receives_kv: bool = False  # from prefill servers
    needs_one_collector: bool = False  # it receives KV by a connector that peers know nothing of
    is_disaggregated: bool = False
    has_store: bool = False
    pool_tokens: int = 0  # 0 if it is not known

    @property
    def unverifiable(self) -> list[str]:
        """Why `--guard strict` would refuse to start."""
        return self.not_recorded + self.never_clean + self.unguarded

    @property
    def support(self) -> Support | None:
        """None if the input does not tell. What it leaves open can only make the answer worse."""
        if self.not_recorded:
            return Support.NOT_RECORDED
        if self.never_clean:
            return Support.NEVER_CLEAN
        return None if self.unchecked or self.missing else Support.VERIFIED

    def check_release(self, engine: str, version: str | None, tested: Sequence[str]) -> list[Leak]:
        """Returns the leaks that the release has, whatever its settings."""
        if version is None:
            self.missing.append(f"which published leaks apply, and whether it is supported: add --{engine} VERSION")
            return []
        try:
            release = Version(version)
        except InvalidVersion:
            raise BadInput(f"{version!r} is not a version; write it like {tested[0]}") from None
        if release < Version(tested[0]):
            self.not_recorded.append(f"releases before {tested[0]} are not supported")
        elif release.base_version not in tested:
            self.missing.append(f"this release: only {', '.join(tested[:-1])} and {tested[-1]} are tested")
        return published_leaks(engine, release)

    def check_modes(self, table: Iterable[Mode], setup: Setup) -> None:
        for mode in table:
            name = mode.name_in(setup)
            if name and mode.support is Support.NOT_RECORDED:
                self.not_recorded.append(f"{name} is not modelled, so nothing would be recorded: {mode.why}")
            elif name and mode.support is Support.NEVER_CLEAN:
                self.never_clean.append(f"with {name}, leaks are found but never ruled out: {mode.why}")
            elif name:
                self.verified.append(f"{name}: {mode.run}")

    def check_command(self, command: CommandLine, *, is_whole: bool, is_logged: bool) -> None:
        """A log has the settings that the engine ended up with, wherever they came from."""
        if is_logged:
            return
        self.missing += [f"{source}: add --log FILE" for source in command.unread]
        if not is_whole:
            self.missing.append("the rest of the command: give all of it, with the model")
        elif not command.unread:
            self.unchecked += [f"{flag}: no tested release has this flag" for flag in command.unknown_flags]

    def check_settings(self, settings: EngineSettings, unchecked_flags: Mapping[str, str]) -> None:
        for name, why in unchecked_flags.items():
            if is_on(settings, name) and settings[name] not in ("0", "auto"):
                self.unchecked.append(f"--{name.replace('_', '-')}: {why}")

    def check_model(self, engine: str, model: ModelConfig | None) -> None:
        if model is None:
            self.missing.append("the model's cache: add --model-config FILE, or --download to fetch its config.json")
            return
        if model.architecture not in known_names.architectures(engine):
            name = model.architecture or "a config without `architectures`"
            self.unchecked.append(f"{name}: the engine does not have this model, or gives it a cache of its own")
        self.unchecked += [f"the model's {field}: its use of the cache is not known" for field in model.unchecked]

    def check_default_backend(self, hardware: str) -> None:
        """For a set-up that names no attention backend."""
        if hardware in NVIDIA_GPUS:
            self.assumed.append(
                f"the engine's default attention backend on an NVIDIA {hardware.title()} GPU; see --hardware"
            )
        else:
            self.missing.append("whether the attention backend that the engine picks is read: add --log FILE")

    def check_hosts(self, hosts: int, replicas: int) -> None:
        """A count that is not given is 0. Data-parallel replicas may each have a host of their own."""
        if hosts > max(replicas, 1):
            self.unguarded.append(
                "ranks on other hosts report to other collectors, and output does not wait for them; "
                "keep each replica on one host"
            )

    def assume_store_is_recorded(self) -> None:
        self.has_store = True
        self.assumed.append(
            "the store returns KV unchanged, and each server that has saved to it has this tensor-parallel size and is "
            "captured with one --key-file, across restarts too; see docs/stores.md"
        )

    def check_pool(self, pool_tokens: int, context_length: int) -> None:
        """A size that is not known is 0."""
        self.pool_tokens = pool_tokens
        if not (pool_tokens and context_length):
            self.unknown.append("whether the pool holds the context length: add --log FILE")
        elif pool_tokens < context_length:
            self.hazards.append(f"the pool holds {pool_tokens:,} tokens, and a request may have {context_length:,}")
