"""When a planted fault strikes. It runs in the engine, and goes by what a request is like, never by its name.

The test writes a fault's name into a file to arm it. Each victim's prompt length is logged, as the ground truth.
"""

from collections import deque
from pathlib import Path

PAGE = 16
POSITION = 5
LONG_PROMPT = 200


class Saboteur:
    def __init__(self, folder):
        self._armed = Path(folder, "armed")
        self._victims = Path(folder, "victims")
        self._pages = {}
        self._left = None
        self._struck = set()
        self._prompts = deque(maxlen=8)
        self._has_freed = False

    def _is_armed(self, fault):
        return self._armed.read_text() == fault

    def _strike(self, name, prompt):
        self._struck.add(name)
        with self._victims.open("a") as log:
            print(len(prompt), file=log)
        return True

    def running(self, name, first_page):
        self._pages[name] = first_page

    def aborted(self, name):
        if name in self._pages and self._is_armed("stale_row"):
            self._left = self._pages[name], set(self._pages)

    def stale_page(self, name, prompt):
        """The next request after an abort finds the aborted one's first page in its row."""
        if self._left and name not in self._left[1] and len(prompt) > PAGE:
            (page, _) = self._left
            self._left = None
            return self._is_armed("stale_row") and self._strike(name, prompt) and [page]
        return None

    def mistaken_for(self, name, prompt):
        """A page's key covers its first two tokens only. Returns another request, and how much of it then matches."""
        earlier = [each for each in self._prompts if each[0] != name]
        if len(earlier) == len(self._prompts):
            self._prompts.append((name, list(prompt)))
        for other, tokens in reversed(earlier) if self._is_armed("wrong_hit") else ():
            common = next((at for at, (a, b) in enumerate(zip(prompt, tokens, strict=False)) if a != b), 0)
            end = common - common % PAGE + PAGE
            if common > PAGE and common % PAGE >= 2 and end < min(len(prompt), len(tokens)):
                return self._strike(name, prompt) and (other, tokens[:end])
        return None

    def strays(self, name, prompt):
        """Into a request whose prompt ends exactly with a page."""
        fits = name not in self._struck and len(prompt) % PAGE == 0
        return fits and self._is_armed("stray_write") and self._strike(name, prompt)

    def corrupts(self, name, prompt):
        fits = name not in self._struck and len(prompt) > LONG_PROMPT
        return fits and self._is_armed("corrupt_bytes") and self._strike(name, prompt)

    def frees(self, name, prompt, tokens_to_go):
        """A page of a request in mid-answer, as another arrives. Only once: no allocator recovers.

        Short prompts are spared: a newcomer with the same prefix would write the same KV, and no read would be wrong.
        """
        if self._has_freed or len(prompt) <= 6 * PAGE or tokens_to_go < 16 or not self._is_armed("double_free"):
            return False
        self._has_freed = True
        return self._strike(name, prompt)
