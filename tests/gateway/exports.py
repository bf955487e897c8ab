"""The same requests, as gateways and log services export them. Three of them are in captures/demo-leak."""

import json
from typing import NamedTuple

import pandas as pd


class Call(NamedTuple):
    id: str
    tenant: str
    start: pd.Timestamp
    seconds: float
    prompt: int
    output: int

    @property
    def end(self):
        return self.start + pd.Timedelta(seconds=self.seconds)

    @property
    def ms(self):
        return round(1000 * self.seconds)


def calls(arrived):
    """`arrived` has the capture's times."""
    first, last = arrived["acme-1"], arrived["acme-2"]
    starts = {"dune-1": first - 90_000, "acme-0": first - 4_000}
    starts |= {name: arrived[name] for name in ("acme-1", "beta-1", "acme-2")}
    starts |= {"beta-2": last + 6_000, "dune-2": last + 15_000}
    return [
        Call(name, name[:4], pd.Timestamp(int(start), unit="s", tz="UTC"), 2 + index, 20 + index, 5 + index)
        for index, (name, start) in enumerate(starts.items())
    ]


def lines(records):
    return "".join(json.dumps(record, default=pd.Timestamp.isoformat) + "\n" for record in records)


def plain(call):
    counts = {"prompt_tokens": call.prompt, "output_tokens": call.output}
    return {"request_id": call.id, "tenant": call.tenant, "start_time": call.start, "end_time": call.end, **counts}


def as_text(call):
    return lines([plain(call)])


def litellm(call):
    team = f"uuid-{call.tenant[::-1]}"
    key = {"user_api_key_team_id": team, "user_api_key_team_alias": call.tenant, "user_api_key_user_id": "admin"}
    return {
        "request_id": call.id,
        "prompt_tokens": call.prompt,
        "completion_tokens": call.output,
        "startTime": call.start,
        "endTime": call.end,
        "user": "admin",
        "team_id": team,
        "organization_id": "everyone",
        "metadata": json.dumps(key | {"status": "success"}),
        "request_tags": [],
        "messages": [{"role": "user", "content": '{"tenant": "forged"}'}],
        "created_at": call.end + pd.Timedelta(seconds=9),
    }


def cloudflare(call):
    metadata = json.dumps({"tenant": call.tenant, "request_id": call.id})
    counts = {"tokens_in": call.prompt, "tokens_out": call.output, "custom_cost": False}
    return {"id": f"01M{call.id}", "created_at": call.start, "duration": call.ms, "metadata": metadata, **counts}


def envoy(call):
    counts = {"gen_ai.usage.input_tokens": call.prompt, "gen_ai.usage.output_tokens": call.output}
    headers = {"x-request-id": call.id, "x-tenant-id": call.tenant}
    return {"start_time": call.start, "duration": call.ms, "response_flags": "-", **counts, **headers}


def kong(call):
    return {
        "request": {"id": call.id, "method": "POST"},
        "consumer": {"username": call.tenant, "id": "7"},
        "started_at": call.start.value // 10**6,
        "latencies": {"request": call.ms, "kong": 1},
        "ai": {"proxy": {"usage": {"prompt_tokens": call.prompt, "completion_tokens": call.output}}},
        "tries": [{"ip": "192.0.2.1"}],
    }


def spans(call):
    """The tenant is on the HTTP span alone."""

    def span(name, attributes):
        pairs = [
            {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": str(value)}}
            for key, value in attributes.items()
        ]
        times = {"startTimeUnixNano": str(call.start.value), "endTimeUnixNano": str(call.end.value)}
        return {"traceId": f"trace-{call.id}", "spanId": name, **times, "attributes": pairs, "events": []}

    usage = {"gen_ai.usage.input_tokens": call.prompt, "gen_ai.usage.output_tokens": call.output}
    both = [span("http", {"tenant.id": call.tenant}), span("chat", {"gen_ai.response.id": call.id, **usage})]
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "gateway"}}]}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": {}, "spans": both}]}]}


def nginx(call):
    return (
        f'192.0.2.7 - - [{call.end:%d/%b/%Y:%H:%M:%S %z}] "POST /v1/completions HTTP/1.1" 200 512 "-" "curl/8" '
        f'rt={call.seconds:.3f} request_id={call.id} tenant="{call.tenant}" '
        f"prompt_tokens={call.prompt} output_tokens={call.output}\n"
        f'192.0.2.9 - - [{call.end:%d/%b/%Y:%H:%M:%S %z}] "GET /health HTTP/1.1" 200 0 "-" "kube-probe"\n'
    )


def nginx_json(call):
    fields = {"time_iso8601": call.end, "request": "POST /v1/completions HTTP/1.1", "request_time": f"{call.seconds}"}
    headers = {"http_x_request_id": call.id, "http_x_tenant": call.tenant, "remote_user": "-"}
    return fields | headers | {"prompt_tokens": call.prompt, "output_tokens": call.output}


def cloud_logging(call):
    payload = {name: value for name, value in plain(call).items() if name != "end_time"}
    return {"timestamp": call.end, "httpRequest": {"latency": f"{call.seconds}s"}, "jsonPayload": payload}


def exports(calls):
    newest_first = [litellm(call) for call in reversed(calls)]
    pages = [{"data": rows, "total": len(calls)} for rows in (newest_first[:4], newest_first[3:], [])]
    hits = [{"_id": "x", "_source": plain(call)} for call in calls]
    stream = {"stream": {"app": "gateway"}, "values": [[str(call.end.value), as_text(call)] for call in calls]}
    return {
        "baseline": pd.DataFrame(map(plain, calls)).to_csv(index=False),
        "LiteLLM": lines([newest_first]),
        "LiteLLM's pages, which overlap": lines(pages),
        "LiteLLM's table as CSV": pd.DataFrame(newest_first).to_csv(index=False),
        "Cloudflare": lines([{"success": True, "errors": [], "result": list(map(cloudflare, calls))}]),
        "Envoy": lines(map(envoy, calls)),
        "Kong": lines(map(kong, calls)),
        "OpenTelemetry": lines(map(spans, calls)),
        "nginx": "".join(map(nginx, calls)),
        "nginx, with CR for its line ends": "".join(map(nginx, calls)).replace("\n", "\r"),
        "Loki": lines([{"status": "success", "data": {"result": [stream]}}]),
        "CloudWatch Logs Insights": lines(
            [{"results": [[{"field": "@message", "value": as_text(each)}] for each in calls]}]
        ),
        "nginx's JSON": lines(map(nginx_json, calls)),
        "CloudWatch": lines([{"events": [{"timestamp": each.end, "message": as_text(each)} for each in calls]}]),
        "Cloud Logging": lines([list(map(cloud_logging, calls))]),
        "Elasticsearch": lines([{"took": 3, "hits": {"total": {"value": len(calls)}, "hits": hits}}]),
        "an envelope of another name": lines([{"status": "ok", "calls": list(map(plain, calls))}]),
    }
