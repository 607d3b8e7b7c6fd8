"""An AdmissionReview's bytes in, the answer's bytes out. No I/O."""

import itertools
import logging
import re
from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec

from hardpoint.webhook.mutation import Outcome, mutate_fields
from hardpoint.webhook.pod import PodFields

# The API server takes objects of up to 3 MiB, and the review of an update holds two.
MAX_BYTES = 8 * 2**20
MAX_DEPTH = 256
MAX_COLLECTIONS = 200_000

Result = Literal["mutated", "unchanged", "denied"]

log = logging.getLogger(__name__)


class MalformedReview(Exception):
    """The body is not an AdmissionReview, or is past a limit."""


class _Kind(msgspec.Struct):
    group: str = ""
    kind: str = "Pod"


class _Request(msgspec.Struct):
    uid: Annotated[str, msgspec.Meta(min_length=1)]
    operation: str = "CREATE"
    namespace: str = ""
    kind: _Kind = msgspec.field(default_factory=_Kind)
    object: msgspec.Raw = msgspec.Raw(b"null")  # It is known to be a pod only once `kind` is read.


class _Review(msgspec.Struct, rename="camel"):
    request: _Request
    api_version: Literal["admission.k8s.io/v1", "admission.k8s.io/v1beta1"] = "admission.k8s.io/v1"
    kind: Literal["AdmissionReview"] = "AdmissionReview"


_decode_review = msgspec.json.Decoder(_Review).decode
_decode_pod = msgspec.json.Decoder(PodFields).decode
_encode = msgspec.json.Encoder().encode

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, these are +1 and -1.
_STRING = re.compile(b'"[^"]*"')


def answer(body: bytes, aliases: Collection[str] = ()) -> tuple[Result, bytes]:
    _check_shape(body)
    try:
        review = _decode_review(body)
        request = review.request
        # A patch to an update is refused as a change to a running pod, which leaves it stuck in Terminating.
        creates_pod = request.operation == "CREATE" and request.kind.kind == "Pod" and not request.kind.group
        pod = _decode_pod(request.object) if creates_pod else PodFields()
    except (msgspec.DecodeError, UnicodeError) as error:
        raise MalformedReview(f"not an AdmissionReview of a pod: {str(error)[:200]}") from error
    outcome = mutate_fields(pod, aliases)
    result = _result(outcome)
    if outcome.denial:
        log.info("pod %.63s/%.253s denied: %s", request.namespace, _name(pod), outcome.denial)
    elif log.isEnabledFor(logging.DEBUG):
        log.debug("pod %.63s/%.253s %s", request.namespace, _name(pod), result)
    response = _response(request.uid, outcome)
    return result, _encode({"apiVersion": review.api_version, "kind": review.kind, "response": response})


def _result(outcome: Outcome) -> Result:
    if outcome.denial:
        return "denied"
    return "mutated" if outcome.patch else "unchanged"


def _name(pod: PodFields) -> str:
    if pod.metadata is None:
        return ""
    return pod.metadata.name or pod.metadata.generate_name or ""


def _response(uid: str, outcome: Outcome) -> dict[str, Any]:
    response: dict[str, Any] = {"uid": uid, "allowed": not outcome.denial}
    if outcome.denial:
        response["status"] = {"code": 403, "reason": "Forbidden", "message": outcome.denial}
    if outcome.patch:
        response["patchType"] = "JSONPatch"
        response["patch"] = _encode(outcome.patch)  # These are bytes, which become base64.
    if outcome.warnings:
        response["warnings"] = outcome.warnings
    return response


def _check_shape(body: bytes) -> None:
    """This comes before decoding, whose own limit on nesting differs from one Python to the next.

    The body is cut down to its brackets, each of which is a step of one level, in or out.
    """
    if body.count(b"{") + body.count(b"[") <= MAX_DEPTH:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(_BRACKETS_AS_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    # Only strings that hold brackets are left. Removing millions would be slow, so they have the same limit.
    steps, strings = _STRING.subn(b"", structure, count=MAX_COLLECTIONS)
    if strings == MAX_COLLECTIONS or len(steps) > 2 * MAX_COLLECTIONS:
        raise MalformedReview(f"more than the limit of {MAX_COLLECTIONS:,} objects and arrays")
    before_unclosed_string = memoryview(steps.partition(b'"')[0])
    depths = itertools.accumulate(before_unclosed_string.cast("b"))
    if max(depths, default=0) > MAX_DEPTH:
        raise MalformedReview(f"nested deeper than the limit of {MAX_DEPTH} levels")
