import asyncio
import json
from collections import deque

from harness import COMMAND, TARGETS, Started, assert_refused, marked_line, output_of, run

from tracer.capture.options import Options
from tracer.capture.session import Session
from tracer.cli.commands.top import TopSink
from tracer.reports.top_screen import TopScreen
from tracer.target.process.live import LiveProcess

LINE = marked_line(TARGETS / "bare.py", "# LEAK")


def test_top_in_a_pipe_prints_plain_snapshots_with_the_leaks_growth(live, bare):
    target = bare()
    target.tell("leak 100")
    *_, last = map(json.loads, output_of("top", "-p", target.pid, "--json", "-c", 9, "--interval", "0.3").splitlines())
    (row,) = last["rows"]
    assert (row["line"], row["live_bytes"]) == (LINE, 100_000 * row["live_blocks"])
    assert 1e6 < row["bytes_per_second"] < 11e6
    assert 1e6 < row["allocated_bytes_per_second"] < 11e6
    assert last["resident_bytes"] > 0
    assert (last["answer"], row["device"]) == ("leak", "cpu")

    top = live.keep(Started([*COMMAND, "top", "-p", target.pid, "--interval", "0.2"]))
    assert "RSS" in top.out.until(f"# process {target.pid}")
    target.kill()
    assert top.wait() == 0
    assert "\x1b" not in top.out.rest()
    assert "killed by SIGKILL" in top.err.rest()
    assert_refused(run("top", "-p", live.keep(Started(["sleep", "100"])).pid), "PyTorch")


def test_the_first_snapshot_has_the_older_tensors_or_says_that_it_lacks_them(bare):
    target = bare()
    target.ask("make_older_tensor")
    first = ("top", "-p", target.pid, "-c", 1, "--interval", "1ms")
    assert json.loads(output_of(*first, "--json"))["live_bytes"] == {"cpu": 4096}
    paced = output_of(*first, "--budget", "0.1%")
    assert ("older tensors not all counted yet" in paced) != ("[before the recording]" in paced)


def test_the_keys_sort_filter_pause_and_open_a_stack_at_80_by_24(live, bare):
    target = bare()
    with Session(Options(), print) as session:
        session.follow(LiveProcess(target.pid), is_root=True)
        reports = []
        session.sinks.append(TopSink(session, 0.1, reports.append, None))

        def next_report():
            session.run(lambda: bool(reports), 0.1)
            return reports.pop()

        next_report()
        target.ask("hold 2 1000000")
        target.ask("four_sites 1")
        first = next_report()
        target.ask("fill_memory 5")
        second = next_report()

    async def use():
        queue, notes = deque([first]), deque()
        app = TopScreen(queue, notes, "site", "live")
        async with app.run_test(size=(80, 24)) as pilot:

            async def screen(*keys):
                await pilot.press(*keys)
                await pilot.pause(0.3)
                return [strip.text for strip in app.screen._compositor.render_strips()]

            lines = await screen()
            assert (len(lines), {len(line) for line in lines}) == (24, {80})
            assert [line.split()[0] for line in lines[1:3]] == ["Tensors", "RSS"]
            assert "1.9 MiB" in lines[5]
            assert "listcomp" in lines[5] or "hold" in lines[5]
            assert all(word in lines[-1] for word in ("Sort", "Filter", "Pause", "Stack", "Quit"))
            assert "by rate" in (await screen("s", "s"))[0]
            assert "[no op]" in (await screen("o"))[5]
            lines = await screen("o", "slash", *"four_s", "enter")
            rows = [line for line in lines[5:-1] if line.strip()]
            assert sum("four_sites" in line for line in lines) == len(rows) == 4
            assert any("churn(1_000_000, 2)" in line for line in await screen("enter"))
            await screen("escape", "escape", "p")
            queue.append(second)
            assert "fill_memory" not in "".join(await screen())
            assert "fill_memory" in "".join(await screen("p"))
            verdict = (await screen())[3]
            notes.append("warning: events were lost")
            assert [line.strip() for line in (await screen())[3:5]] == [verdict.strip(), notes[0]]

    asyncio.run(use())
