"""Checks as JUnit XML. What is inconclusive is an error, since servers take a skipped test for a good one."""

import re
from collections import Counter
from xml.etree import ElementTree

from kvforensics.analysis.views.wording import printable
from kvforensics.report.checks import FAILED, INCONCLUSIVE, SKIPPED, Check

_TAGS = {FAILED: "failure", INCONCLUSIVE: "error", SKIPPED: "skipped"}
_NOT_XML = re.compile("[\ufffe\uffff]")  # beside what `printable` escapes


def _text(value: str) -> str:
    return _NOT_XML.sub("\ufffd", printable(value))


def render(command: str, checks: list[Check]) -> bytes:
    states, name = Counter(each.state for each in checks), f"kvforensics.{command}"
    counts = {
        "tests": len(checks),
        "failures": states[FAILED],
        "errors": states[INCONCLUSIVE],
        "skipped": states[SKIPPED],
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {key: str(count) for key, count in counts.items()}, name=name)
    for check in checks:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=_text(check.name))
        if check.state in _TAGS:
            outcome = ElementTree.SubElement(case, _TAGS[check.state], message=_text(check.message))
            outcome.text = "\n".join(map(_text, check.lines))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"
