"""As much of /proc as tells whose a process is."""

HOST = "pid:[4026531836]"
CONTAINER = "pid:[4026532999]"


class Proc:
    def __init__(self, path, namespace):
        self.path = path
        (path / "self/ns").mkdir(parents=True)
        (path / "self/ns/pid").symlink_to(namespace)

    def add(self, pid, parent=1, group=None, session=None, inner=None, name="python", file="/dev/null", ring=False):
        folder = self.path / str(pid)
        (folder / "fd").mkdir(parents=True)
        if file:
            (folder / "fd/3").symlink_to(file)
        (folder / "maps").write_text("7f00-7f01 rw-s 00000000 00:01 7 /memfd:kvforensics (deleted)\n" if ring else "")
        pids = f"{pid}\t{inner}" if inner else pid
        (folder / "status").write_text(
            f"Name:\t{name}\nPPid:\t{parent}\nNSpid:\t{pids}\nNSpgid:\t{group or pid}\nNSsid:\t{session or pid}\n"
        )
