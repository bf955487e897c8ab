"""What a server offers. Its schema lists more than its model can do, so each way in is tried once."""

from dataclasses import dataclass
from typing import Any

from kvforensics.analysis.results import JsonFields
from kvforensics.audit import actions
from kvforensics.audit.api import endpoints
from kvforensics.audit.api.endpoints import Endpoint
from kvforensics.audit.deployment import SCHEMA_PATH
from kvforensics.audit.driver import ServerStopped
from kvforensics.audit.limits import ApiFeatures
from kvforensics.audit.observations import match_requests
from kvforensics.audit.requests import (
    AUDIO,
    DISCOVERY,
    EMBEDDINGS,
    IMAGE,
    SERVED,
    TENANTS,
    AuditReply,
    AuditRequest,
    PromptPiece,
)
from kvforensics.audit.session import RECORDING_WAIT_SECONDS, AuditSession

AUDITED = "audited"
REFUSED = "refused"
FAILED = "failed"
NOT_RECORDED = "not recorded"
UNKNOWN = "not known to the audit"
NEEDS_ROUTER = "needs a router"
_LENGTH = 16
_ATTEMPTS = 3
_FIRST_REQUEST_SECONDS = 60.0  # an endpoint may load its own code at first
_PROMPT_FIELDS = {"prompt", "messages", "input", "text", "query", "input_ids", "token_ids", "texts"}
_RUNS_NO_MODEL = ("tokenize", "render", "count_tokens", "parse_function_call", "separate_reasoning")


@dataclass(frozen=True)
class EndpointResult(JsonFields):
    name: str | None
    path: str
    status: str


@dataclass(frozen=True)
class Discovery:
    api: ApiFeatures
    endpoints: list[EndpointResult]


def _can_route(session: AuditSession, endpoint: Endpoint) -> bool:
    """Between prefill and decode servers, the audit routes only what the engines' own routers do."""
    routable = endpoints.COMPLETIONS, endpoints.CHAT, endpoints.GENERATE
    return not session.driver.deployment.addresses.prefill or endpoint in routable


def _try_once(session: AuditSession, endpoint: str, **more: Any) -> AuditReply:
    piece = PromptPiece(session.ids.prompt_seed(), _LENGTH, TENANTS[0])
    request = AuditRequest(
        session.ids.request_id(TENANTS[0]), 2, (piece,), endpoint=endpoint, purpose=DISCOVERY, **more
    )
    try:
        session.driver.send([request], min_timeout=_FIRST_REQUEST_SECONDS)
    except ServerStopped as error:
        if not session.recover(f"{error} at a first request to {endpoints.BY_NAME[endpoint].path}"):
            raise
    return session.driver.rounds[-1][0]


def _try(session: AuditSession, endpoint: str, **more: Any) -> AuditReply:
    """A busy gateway must not cost the audit an endpoint."""
    stops = len(session.stops)
    for _ in range(_ATTEMPTS):
        reply = _try_once(session, endpoint, **more)
        if not reply.may_succeed_later or len(session.stops) > stops:
            break
    return reply


def _try_media(session: AuditSession, served: list[str]) -> dict[str, AuditReply]:
    deployment = session.driver.deployment
    places = {IMAGE: endpoints.CHAT, AUDIO: endpoints.CHAT} if deployment.dialect.takes_token_ids else {}
    for endpoint, name in ((endpoints.COMPLETIONS, "prompt_embeds"), (endpoints.GENERATE, "input_embeds")):
        if deployment.hidden_size and name in deployment.schema.fields(endpoint.path):
            places[EMBEDDINGS] = endpoint
    return {
        kind: _try(session, endpoint.name, media=kind, media_seed=session.ids.name())
        for kind, endpoint in places.items()
        if endpoint.name in served
    }


def _keeps_responses(session: AuditSession) -> bool:
    conversation = session.ids.name()
    return all(_try(session, endpoints.RESPONSES.name, conversation=conversation).outcome == SERVED for _ in range(2))


def _unknown_endpoints(session: AuditSession) -> list[EndpointResult]:
    """Those that take a prompt, by their fields."""
    deployment = session.driver.deployment
    schema = deployment.schema
    known = [endpoint for endpoint in endpoints.ALL if endpoint.engine in (None, deployment.dialect.engine)]
    return [
        EndpointResult(None, path, UNKNOWN)
        for path in schema.paths
        if all(path != endpoint.path for endpoint in known)
        and not path.endswith(_RUNS_NO_MODEL)
        and not _PROMPT_FIELDS.isdisjoint(schema.fields(path))
    ]


def discover(session: AuditSession) -> Discovery:
    deployment = session.driver.deployment
    candidates = list(filter(deployment.may_serve, endpoints.ALL))
    replies = {endpoint.name: _try(session, endpoint.name) for endpoint in candidates if _can_route(session, endpoint)}
    served = [name for name, reply in replies.items() if reply.outcome == SERVED]
    with_media = {kind: reply for kind, reply in _try_media(session, served).items() if reply.outcome == SERVED}
    requests = [reply.request for reply in (*map(replies.__getitem__, served), *with_media.values())]
    analysis = session.captures.wait_until_recorded((request.id for request in requests), RECORDING_WAIT_SECONDS)
    sent_ids = match_requests(analysis, session.driver.replies)
    lengths = {sent_ids[each.number]: each.prompt_length for each in analysis.requests if each.number in sent_ids}
    unrecorded = {request.endpoint for request in requests if request.id not in lengths}
    audited = [name for name in served if name not in unrecorded]

    def status(name: str) -> str:
        if name not in replies:
            return NEEDS_ROUTER
        if name in served:
            return AUDITED if name in audited else NOT_RECORDED
        return FAILED if replies[name].may_succeed_later or not replies[name].status else REFUSED

    def takes_item(reply: AuditReply) -> bool:
        """A server for text may drop the item and answer all the same."""
        plain = replies[reply.request.endpoint or ""]
        return plain.request.endpoint in audited and lengths[reply.request.id] > lengths[plain.request.id] + 2

    offered_actions = actions.offered(deployment, session.flags)
    has_sessions = endpoints.GENERATE.name in audited and actions.OPEN_SESSION in offered_actions
    conversations = [endpoints.GENERATE.name] if has_sessions else []
    if endpoints.RESPONSES.name in audited and deployment.dialect.takes_token_ids and _keeps_responses(session):
        conversations.append(endpoints.RESPONSES.name)
    fields = {name: tuple(deployment.schema.fields(endpoints.BY_NAME[name].path)) for name in audited}
    if not deployment.schema.is_known and deployment.dialect.takes_salt:
        fields = dict.fromkeys(audited[:1], ("cache_salt",))
    api = ApiFeatures(
        endpoints=tuple(audited),
        fields={name: names for name, names in fields.items() if names},
        media={kind: reply.request.endpoint or "" for kind, reply in with_media.items() if takes_item(reply)},
        conversations=tuple(conversations),
        actions=offered_actions,
    )
    results = [EndpointResult(endpoint.name, endpoint.path, status(endpoint.name)) for endpoint in candidates]
    if not deployment.schema.is_known:
        results.append(EndpointResult(None, SCHEMA_PATH, REFUSED))
    return Discovery(api, results + _unknown_endpoints(session))
