"""What the audit is given: flags, addresses, reproducers, and command lines that it must make public."""

import json
from dataclasses import replace

import pytest
import yaml

from kvforensics.audit import flags, reproducer, scenarios
from kvforensics.audit.http_client import ServerAddress
from kvforensics.audit.requests import AuditReply, AuditRequest
from kvforensics.cli import audit, ci_options
from kvforensics.cli.main import build_parser, main
from kvforensics.errors import BadInput
from tests.support import ROOT, kept

REQUEST = {"id": "audit-acme-0000001", "new": 4, "prompt": " the of"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give either the engine's command"),
        ("-- no-such-program --port 1", "not a program"),
        ("-- sh serve.sh", "give --url"),
        ("--prefill 127.0.0.1:1 -- sh", "both --prefill and --decode"),
        ("--url ftp://127.0.0.1 -- sh", "not an HTTP address"),
        ("--url http://user:secret@127.0.0.1 -- sh", "KVFORENSICS_API_KEY"),
        ("--url 127.0.0.1:99999 -- sh", "no valid host and port"),
        ("--seconds nan -- sh", "--seconds must be"),
        ("--requests 0 -- sh", "--requests must be"),
        ("--skip aborts -- sh", "knows no scenario 'aborts'"),
        ("--skip salts --require salts -- sh", "both required and skipped"),
        ("--fail-on typo -- sh", "knows no hazard"),
        ("--url 127.0.0.1:1 --captures missing", "does not exist"),
        ("--url 127.0.0.1:1 --replay missing -- sh", "cannot read"),
    ],
)
def test_bad_arguments_start_nothing(tmp_path, capsys, arguments, message):
    assert main(["audit", "-o", str(tmp_path / "audit"), *arguments.split()]) == 2
    errors = capsys.readouterr().err
    assert message in errors and "secret" not in errors and not (tmp_path / "audit").exists()


@pytest.mark.parametrize(
    ("url", "parsed"),
    [
        ("localhost:8000", "http://localhost:8000"),
        ("http://[::1]:30000/v1/", "http://[::1]:30000"),
        ("https://localhost/llm/v1/completions", "https://localhost:443/llm"),
    ],
)
def test_addresses_as_people_write_them(url, parsed):
    assert str(ServerAddress.parse(url)) == parsed


@pytest.mark.parametrize(
    ("command", "port"),
    [
        ("vllm serve m", 8000),
        ("python -m sglang.launch_server", 30000),
        ("/opt/bin/vllm serve m --port=9000 --nccl-port 1", 9000),
        ("sh run.sh --port 1 --port 2", None),
    ],
)
def test_where_a_command_listens(command, port):
    assert flags.port(command.split()) == port


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--api-key one two --max-total-tokens 256", "--api-key HIDDEN HIDDEN --max-total-tokens 256"),
        ("--hf-token=one --tokenizer org/name", "--hf-token=HIDDEN --tokenizer org/name"),
        ("/home/ada/bin/vllm --lora red=/home/ada/red", ".../vllm --lora red=.../red"),
        ('--config {"password":"one","kv_role":"both"}', '--config {"password":HIDDEN,"kv_role":"both"}'),
        ("--store redis://ada:one@localhost:1", "--store redis://localhost:1"),
    ],
)
def test_a_public_command_line(given, shown):
    assert " ".join(flags.without_secrets(given.split())) == shown


def saved(tmp_path, content, encoding="utf-8"):
    path = tmp_path / "reproducer.json"
    path.write_text(content if isinstance(content, str) else json.dumps({"schema": 1} | content), encoding)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_reproducer_keeps_its_requests_and_nothing_else(tmp_path, encoding):
    content = {
        "rounds": [[REQUEST | {"salt": "é", "follows": 1}]],
        "engines": [{"engine": "vllm"}],
        "commands": [["rm"]],
    }
    [[request]], engine = reproducer.load(saved(tmp_path, content, encoding).parent)
    assert (request.id, request.max_tokens, request.prompt, request.salt, request.follows, engine) == (
        *REQUEST.values(),
        "é",
        None,
        "vllm",
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not JSON at line 1"),
        ("[" * 100_000, "not JSON"),
        ({"rounds": []}, 'no "rounds"'),
        ({"schema": 3, "rounds": [[REQUEST]]}, "upgrade"),
        ({"rounds": [[REQUEST], [REQUEST] * 513]}, "round 2, is not a list of 1 to 512"),
        ({"rounds": [[REQUEST, 3]]}, "round 1, request 2 is not an object"),
        ({"rounds": [[REQUEST | {"id": "audit-acme-0000001\r\nHost: x"}]]}, '"id" must be'),
        ({"rounds": [[REQUEST | {"id": ""}]]}, '"id" must be'),  # SGLang would abort every request
        ({"rounds": [[REQUEST | {"prompt": None}]]}, '"prompt" must be'),
        ({"rounds": [[REQUEST | {"delay": float("inf")}]]}, '"delay" must be'),
        ({"rounds": [[REQUEST | {"samples": True}]]}, '"samples" must be'),
        ({"rounds": [[REQUEST | {"endpoint": "/collective_rpc"}]]}, '"endpoint" must be one of'),
        ({"rounds": [[REQUEST | {"action": "/update_weights"}]]}, '"action" must be one of'),
        ({"rounds": [[REQUEST | {"action": "load an adapter", "adapter": "../x"}]]}, '"adapter" must be'),
        *(
            ({"rounds": [[REQUEST | {"fields": fields}]]}, '"fields" must be')
            for fields in (
                {"bootstrap_host": "localhost"},
                {"kv_transfer_params": {}},
                {"custom_logit_processor": "80"},
                {"chat_template": "x"},
                {"new_field": "http://localhost/"},
                {"messages": [{"content": [{"image_url": {}}]}]},
            )
        ),
    ],
)
def test_a_damaged_reproducer(tmp_path, content, message):
    with pytest.raises(BadInput, match=message):
        reproducer.load(saved(tmp_path, content))


def test_a_reproducer_names_nobody_from_outside_the_audit(tmp_path):
    [finding] = kept("demo-leak").analysis.summary.findings
    finding = replace(finding, reader=replace(finding.reader, request=REQUEST["id"]))
    reply = AuditReply(AuditRequest(REQUEST["id"], 4), REQUEST["prompt"], "served")
    reproducer.save(tmp_path, [[reply]], finding, reproducer.ONCE, reproducer.EngineSetup([], [], "toy", 0, 1))
    page = (tmp_path / "README.md").read_text()
    assert finding.writer.request == "acme-1" and "acme-1" not in page and "(acme)" not in page
    assert f"{REQUEST['id']} (beta) read 32 tokens of a request from outside the audit" in page


def test_the_example_workflows_command_is_understood():
    workflow = yaml.safe_load((ROOT / "deploy/audit-workflow.yml").read_text())
    [command] = [step["run"] for step in workflow["jobs"]["audit"]["steps"] if step.get("name") == "Audit"]
    arguments = build_parser().parse_args(command.split()[1:])
    options = audit._options(arguments)
    assert (options.command, options.required) == (["sh", "serve.sh"], {"full-pool"})
    assert ci_options.forbidden_hazards(arguments) == ["pool-smaller-than-context", "cross-salt-hit"]


def test_every_scenario_is_described():
    assert [name for name in scenarios.NAMES if f"`{name}`" not in (ROOT / "docs/audit.md").read_text()] == []
