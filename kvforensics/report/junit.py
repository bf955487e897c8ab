"""Checks as JUnit XML. An inconclusive check is an error, since CI servers count a skipped test as a pass."""

import re
from collections import Counter
from xml.etree import ElementTree

from kvforensics.report.checks import FAILED, INCONCLUSIVE, SKIPPED, Check
from kvforensics.text import printable

_TAGS = {FAILED: "failure", INCONCLUSIVE: "error", SKIPPED: "skipped"}
_ILLEGAL_IN_XML = re.compile("[\ufffe\uffff]")  # `printable` escapes the others


def _xml_text(value: str) -> str:
    return _ILLEGAL_IN_XML.sub("\ufffd", printable(value))


def render(command: str, checks: list[Check]) -> bytes:
    states = Counter(check.state for check in checks)
    name = f"kvforensics.{command}"
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", tests=str(len(checks)))
    for attribute, state in (("failures", FAILED), ("errors", INCONCLUSIVE), ("skipped", SKIPPED)):
        suite.set(attribute, str(states[state]))
    suite.set("name", name)
    for check in checks:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=_xml_text(check.name))
        if check.state in _TAGS:
            outcome = ElementTree.SubElement(case, _TAGS[check.state], message=_xml_text(check.message))
            outcome.text = "\n".join(map(_xml_text, check.lines))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"
