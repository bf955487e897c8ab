"""Writes kvforensics/doctor/known/ from the engines' sources, which it parses and does not import.

For a new release, run `python -m tests.doctor.engine_names` and read the diff. A new flag that changes which slots
are read or written needs a row in the table of modes, or a line in `doctor`'s `_UNCHECKED_FLAGS`.
"""

import ast
import re
import textwrap

from kvforensics.engines.sglang import modes as sglang_modes
from kvforensics.engines.vllm import modes as vllm_modes
from tests.support import ROOT

KNOWN = ROOT / "kvforensics/doctor/known"

_VLLM_REGISTRIES = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
_VLLM_OWN_CACHE = re.compile(
    r"^class \w+\(\w*(?<!Video)Backend\)|CrossAttention\(|StaticSinkAttention|RSWAAttention|PrefixLM|dash_attention"
    r"|subclass_attention_backend",
    re.MULTILINE,
)
# These have backends of their own too, which the table of modes or a field of the config accounts for.
_VLLM_CHECKED = ("deepseek_v2", "vllm.models.deepseek_v4", "vllm.models.glm5next", "vllm.models.kimi_k3")
# These change their attention elsewhere, run a layer more than once in a step, or keep no KV.
_UNCHECKED = re.compile(
    r"SlotDecision|Voxtral|Diffusion|UnlimitedOCR|Loop|Dory|Ricursive|Nanbeige|Prefix|Flint|MuseSpark|Lfm3|Beam|MossVL"
    r"|FireRed|Ergo|GteModel|FunASR|OmniASR|Bidirectional|NextN|Embedding|VisionModel"
)
# SGLang picks pools and backends by architecture in several places. These files' models get their own, or keep no KV.
_SGLANG_UNCHECKED = re.compile(
    r"bert|clip|siglip|embedding|classification|reward|_rm$|reranker|decision|diffusion|llada|sdar|hrm_text|loopcoder"
    r"|nextn|mtp|eagle|dflash|dspark|dfly|lilicorr|mindspore|transformers|nemotron_parse|nemotron_shortcut|unlimited_ocr"
    r"|dots3|ergo|ernie55|flint|hunyuan_v4|inkling|minicpm$|minimax_m3|muse_spark|qwen4_exp|step5|lfm3|phi3_small"
)


def source(engine, release):
    return ROOT / ".rigs" / engine / "releases" / release / engine


def _nodes(file, kind):
    return [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, kind)]


def _name(flag):
    return flag.removeprefix("--").replace("-", "_")


def _added_flags(file):
    """Each spelling in a call of `add_argument`, and the setting that it sets."""
    for call in _nodes(file, ast.Call):
        if getattr(call.func, "attr", None) == "add_argument":
            flags = [argument.value for argument in call.args if isinstance(argument, ast.Constant)]
            names = [_name(flag) for flag in flags if flag.startswith("--")]
            dests = [keyword.value for keyword in call.keywords if keyword.arg == "dest"]
            dests = [dest.value for dest in dests if isinstance(dest, ast.Constant)]
            if names:
                yield from ((_name(flag) if flag[1] == "-" else flag, [*dests, *names][0]) for flag in flags)


def _field_flags(file, is_wanted):
    """Each field of a class of arguments is a flag, and its annotation may give other spellings."""
    for definition in filter(is_wanted, _nodes(file, ast.ClassDef)):
        for field in (node for node in definition.body if isinstance(node, ast.AnnAssign)):
            name = field.target.id
            strings = [node.value for node in ast.walk(field.annotation) if isinstance(node, ast.Constant)]
            aliases = [_name(text) for text in strings if re.fullmatch(r"--[\w-]+", str(text))]
            if not name.startswith("_"):
                yield from ((spelling, name) for spelling in (name, *aliases))


def vllm_flags(root):
    for file in (root / "engine/arg_utils.py", *root.glob("entrypoints/*/cli_args.py")):
        yield from _added_flags(file)
        yield from _field_flags(file, lambda definition: definition.name in ("BaseFrontendArgs", "FrontendArgs"))


def sglang_flags(root):
    yield from _added_flags(root / "srt/server_args.py")
    yield from _field_flags(root / "srt/server_args.py", lambda definition: definition.name == "ServerArgs")
    for file in root.glob("srt/arg_groups/fields/*.py"):
        yield from _field_flags(file, bool)


def _has_own_cache(root, module):
    path = (
        root.parent / module.replace(".", "/")
        if module.startswith("vllm.")
        else root / "model_executor/models" / module
    )
    files = path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]
    return any(_VLLM_OWN_CACHE.search(file.read_text()) for file in files)


def vllm_architectures(root):
    for assignment in _nodes(root / "model_executor/models/registry.py", ast.Assign):
        if getattr(assignment.targets[0], "id", None) in _VLLM_REGISTRIES:
            for name, (module, _) in ast.literal_eval(assignment.value).items():
                if module in _VLLM_CHECKED or not _has_own_cache(root, module):
                    yield name


def sglang_architectures(root):
    for file in root.glob("srt/models/*.py"):
        entry = re.search(r"^EntryClass = (\[[^]]*\]|\w+)", file.read_text(), re.MULTILINE)
        if entry and not _SGLANG_UNCHECKED.search(file.stem):
            yield from re.findall(r"\b[A-Z]\w+", re.sub("#.*", "", entry[1]))


def files(engine):
    """The text of each of the engine's files, by its path."""
    releases, flags, architectures = {
        "vllm": (vllm_modes.RELEASES, vllm_flags, vllm_architectures),
        "sglang": (sglang_modes.RELEASES, sglang_flags, sglang_architectures),
    }[engine]
    roots = [source(engine, release) for release in releases]
    settings = {spelling: name for root in roots for spelling, name in flags(root)}
    words = {
        "flags": {spelling if spelling == name else f"{spelling}={name}" for spelling, name in settings.items()},
        "architectures": {name for root in roots for name in architectures(root) if not _UNCHECKED.search(name)},
    }
    return {
        KNOWN / f"{engine}-{kind}.txt": textwrap.fill(" ".join(sorted(names)), 120, break_on_hyphens=False) + "\n"
        for kind, names in words.items()
    }


if __name__ == "__main__":
    for engine in ("vllm", "sglang"):
        for path, text in files(engine).items():
            path.write_text(text)
