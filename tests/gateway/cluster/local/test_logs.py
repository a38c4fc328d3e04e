"""The logs of a local cluster: how long they last, how large they grow, and who can read them."""

import stat
import sys

import pytest

from sdcp.cluster.home import Home, Member
from sdcp.cluster.local import logs
from sdcp.cluster.local.plan import Launch
from sdcp.cluster.local.process_manager import ProcessManager
from tests.cluster.harness import eventually

COUNTING = "import itertools, os\nfor n in itertools.count(): os.write(1, b'%d\\n' % n)"


@pytest.fixture
def home(tmp_path):
    (home := Home(tmp_path)).create()
    home.run.mkdir()
    return home


@pytest.fixture
def start(home):
    """A function that begins a run whose only process is this Python program."""
    runs = []

    def start(program):
        member = Member(name="frontend-1", role="frontend", uri="", cert="", key="")
        runs.append(children := ProcessManager(home, admin=None, waiting_for=[]))
        children.start([Launch(member, [sys.executable, "-c", program])])
        children.remove([])  # It then counts as started.
        return children

    yield start
    for children in runs:
        children.kill_all()


async def test_a_log_keeps_the_lines_of_an_earlier_run(home, start):
    log = home.log("frontend-1")
    for word in ("first", "second"):
        children = start(f"print('{word}')")

        async def is_written(word=word):
            return word in log.read_text()

        await eventually(is_written)
        children.kill_all()
    assert log.read_text().split() == ["first", "second"]


async def test_a_full_log_makes_room_and_loses_no_line_meanwhile(home, start, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 1000)
    children, earlier, parts = start(COUNTING), home.logs / "frontend-1.log.1", [""]

    async def has_filled_five_times():
        await children.turn()
        if earlier.exists() and (text := earlier.read_text()) != parts[-1]:
            parts.append(text)
        return len(parts) > 5

    await eventually(has_filled_five_times)
    children.kill_all()
    lines = "".join([*parts, home.log("frontend-1").read_text()]).split()
    assert lines == list(map(str, range(len(lines))))
    assert {file.name for file in home.logs.iterdir()} == {"frontend-1.log", earlier.name}


def test_what_is_kept_in_a_folder_that_others_can_read_is_private(tmp_path):
    home = Home(tmp_path)
    for folder in (home.root, home.logs, home.cache, tmp_path / "photos"):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
    with home.exclusive():
        shared = [p for p in (tmp_path, *tmp_path.iterdir()) if p.stat().st_mode & stat.S_IROTH]
    assert shared == [tmp_path, tmp_path / "photos"]
