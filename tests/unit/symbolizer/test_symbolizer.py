"""Native names, lines and unwind rules, with addr2line and readelf as the oracles."""

import lzma
import os
import re
import shutil

import pytest
from building import build_plugin, split_debug, tool
from hypothesis import given
from hypothesis import strategies as st

from symbolizer import cache, worker
from symbolizer.cfi import Base, UnwindRule, UnwindTable
from symbolizer.debug_files import Library
from symbolizer.elf import BadElf, ElfFile
from symbolizer.names import readable, shorten
from symbolizer.native import Resolver
from symbolizer.tls import read_tls
from tracer.target.arch import x86_64


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return build_plugin(tmp_path_factory.mktemp("plugin") / "libplugin.so")


def describe(path, **options):
    with ElfFile.open(str(path)) as elf:
        return Library(str(path), elf.build_id, str(path), **options)


def resolve(library, addresses, lines=True):
    resolver = Resolver(library)
    try:
        return resolver.resolve(addresses, lines)
    finally:
        resolver.close()


def calls_in(path):
    """Returns the address of the last byte of every call, which is what a stack holds."""
    lines = re.findall(r"^ +([0-9a-f]+):\t((?:\w\w )+) *\tcall", tool("objdump", "-dw", "-j.text", path), re.MULTILINE)
    return [int(address, 16) + len(code.split()) - 1 for address, code in lines]


def by_addr2line(path, addresses):
    printed = tool("addr2line", "-afie", path, *map(hex, addresses))
    for block in re.split(r"^0x\w+\n", printed, flags=re.MULTILINE)[1:]:
        yield [(name, file, int(line)) for name, file, line in re.findall(r"(.*)\n(.*):(\d+)", block) if file != "??"]


# At -O0 with DWARF 5, addr2line 2.40 gives some lines of headers the name of the main file.
@pytest.mark.parametrize("flags", [["-O2", "-gdwarf-5"], ["-O2", "-gdwarf-4"], ["-O0", "-gdwarf-4"]])
def test_names_lines_and_inlined_calls_equal_addr2lines(tmp_path, flags):
    path = build_plugin(tmp_path / "lib.so", *flags)
    addresses = calls_in(path)
    answer, compared = resolve(describe(path), addresses), 0
    for ours, theirs in zip(answer.places, by_addr2line(path, addresses), strict=True):
        if theirs:
            assert [place[1:] for place in ours] == [place[1:] for place in theirs]
            for place, (name, _, _) in zip(ours, theirs, strict=True):
                # For a function that is local to its file, addr2line has no scopes, or takes the symbol around it.
                if place is not ours[-1] and "::" not in place.name and readable(name) == ours[-1].name:
                    continue
                assert place.name == readable(name) or place.name.endswith(f"::{readable(name)}")
            compared += 1
    assert compared > 40
    assert answer.warning is None


def test_rules_equal_readelfs_for_every_row_of_libc10(plugin, torch_folder):
    bases, seen = {"rsp": Base.STACK_POINTER, "rbp": Base.FRAME_POINTER}, set()
    for path in (plugin, torch_folder / "lib/libc10.so"):
        with ElfFile.open(str(path)) as elf:
            table = UnwindTable(elf, x86_64.DWARF_REGISTERS)
            for end, body in re.findall(r"FDE cie=\w+ pc=\w+\.\.(\w+)\n((?:.+\n)+)", tool("readelf", "-wF", path)):
                titles, *rows = (line.split() for line in body.splitlines())
                for row in {row[0]: dict(zip(titles, row, strict=False)) for row in rows}.values():
                    if (address := int(row["LOC"], 16)) < int(end, 16):
                        rule, (register, _, offset) = table.rule_at(address), row["CFA"].partition("+")
                        seen.add(rule.base)
                        if register in bases and (saved := row.get("rbp", "u")) != "exp":
                            assert rule == UnwindRule(
                                bases[register], int(offset), 0 if saved == "u" else -int(saved[1:])
                            )
    assert {Base.STACK_POINTER, Base.FRAME_POINTER, Base.REALIGNED} <= seen


@pytest.mark.parametrize("place", ["beside", "by build ID", "by checksum"])
def test_a_separate_debug_file_gives_the_same_answers(tmp_path, place):
    flags = ["-Wl,--build-id=none"] if place == "by checksum" else []
    path = build_plugin(tmp_path / "lib.so", *flags)
    addresses, library = calls_in(path), describe(path, debug_folders=[str(tmp_path / "debug")])
    expected = resolve(library, addresses).places
    if place == "by build ID":
        split_debug(path, tmp_path / f"debug/.build-id/{library.build_id[:2]}/{library.build_id[2:]}.debug")
    else:
        split_debug(path, tmp_path / ".debug/lib.debug")
    assert resolve(library, addresses).places == expected


def test_stripping_leaves_exported_names_and_mini_debug_info_the_rest(plugin, tmp_path):
    addresses, stripped, mini = calls_in(plugin), tmp_path / "stripped.so", tmp_path / "mini"
    expected = resolve(describe(plugin), addresses, lines=False).places
    tool("objcopy", "--strip-all", plugin, stripped)
    exported = resolve(describe(stripped), addresses).places
    assert [] in exported
    assert all(ours in ([], theirs) for ours, theirs in zip(exported, expected, strict=True))
    tool("objcopy", "--only-keep-debug", plugin, mini)
    tool("objcopy", "--strip-debug", mini)
    mini.write_bytes(lzma.compress(mini.read_bytes()))
    tool("objcopy", f"--add-section=.gnu_debugdata={mini}", stripped)
    assert resolve(describe(stripped), addresses).places == expected


def test_a_file_with_another_build_id_is_refused(plugin):
    answer = resolve(Library(str(plugin), "abcd", str(plugin)), calls_in(plugin))
    assert not any(answer.places)
    assert "another build ID" in answer.warning


def test_the_cache_is_used_only_if_no_one_else_can_write_it(tmp_path, monkeypatch, plugin):
    monkeypatch.setenv("TENSORSNOOP_CACHE_DIR", str(folder := tmp_path / "cache"))
    address = calls_in(plugin)[-1:]
    real = resolve(describe(plugin), address, lines=False).places
    (file,) = folder.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    cache.save(file.name, cache.load(file.name).replace(real[0][0].name.encode(), b"from the cache"))
    assert resolve(describe(plugin), address, lines=False).places[0][0].name == "from the cache"
    folder.chmod(0o777)
    assert resolve(describe(plugin), address, lines=False).places == real
    assert cache.problem()


@given(st.randoms(use_true_random=False))
def test_a_damaged_file_gives_answers_or_one_kind_of_error(plugin, chance):
    content, path = bytearray(plugin.read_bytes()), plugin.with_name("damaged.so")
    with ElfFile.open(str(plugin)) as elf:
        code = elf.section(".text")
        spans = [(0, 700), (len(content) - 2500, 2500), *((s.offset, s.size) for s in elf.sections if s.size)]
    for _ in range(3):
        start, size = chance.choice(spans)
        for _ in range(8):
            content[min(len(content) - 1, start + chance.randrange(min(size, 2500)))] = chance.choice([0, 1, 127, 255])
    path.write_bytes(content[: chance.choice([None, None, None, chance.randrange(len(content))])])
    addresses = list(range(code.address, code.address + code.size, 200))
    try:
        library = describe(path)
        library.debug_folders, library.root = [], None
        assert len(resolve(library, addresses, lines=False).places) == len(addresses)
        with ElfFile.open(str(path)) as elf:
            read_tls(elf, x86_64.STATIC_TLS_RELOCATIONS)
            table = UnwindTable(elf, x86_64.DWARF_REGISTERS)
            assert all(isinstance(table.rule_at(address), UnwindRule) for address in addresses)
    except BadElf:
        pass


def test_broken_dwarf_costs_only_the_lines(plugin, tmp_path):
    path = shutil.copy(plugin, tmp_path / "lib.so")
    with ElfFile.open(str(path)) as elf, open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"\xff" * 300, elf.section(".debug_abbrev").offset)
    library, addresses = describe(path), calls_in(path)
    library.build_id = None
    tool("objcopy", "--remove-section=.note.gnu.build-id", path)
    answer = resolve(library, addresses)
    assert answer.places == resolve(library, addresses, lines=False).places
    assert "DWARF" in answer.warning


def test_a_name_that_expands_without_end_stops_only_the_worker(monkeypatch):
    monkeypatch.setattr(worker, "NAMES_SECONDS", 3)
    digits = "123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    bomb = "_Z1f1AIiiE" + "S_IS0_S0_E" + "".join(f"S_IS{digit}_S{digit}_E" for digit in digits)
    helper = worker.Worker()
    assert helper.readable([bomb]) == [bomb]
    monkeypatch.undo()
    assert helper.readable(["_ZN1a1bEv"]) == ["a::b"]
    helper.close()


@pytest.mark.parametrize(
    ("long", "short"),
    [
        ("at::_ops::mm::call(at::Tensor const&, at::Tensor const&)", "at::_ops::mm::call"),
        ("std::vector<a<b>, c> ns::f<int, (bool)1>(void (*)(int)) const", "ns::f"),
        ("at::(anonymous namespace)::f(int)::'lambda0'(long)::operator()(long) const", "at::f::lambda::operator()"),
        ("bool operator< <a>(a const&, a const&)", "operator<"),
        ("a::b<c>::operator->() const", "a::b::operator->"),
        ("operator new(unsigned long)", "operator new"),
        ("a::name[abi:cxx11]() &&", "a::name"),
    ],
)
def test_a_short_name_has_no_return_type_template_arguments_or_parameters(long, short):
    assert shorten(long) == short
