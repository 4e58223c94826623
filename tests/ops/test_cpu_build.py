import pytest

from jaxserve.ops.cpu import BuildError, build, load_kernels


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def use_compiler(tmp_path, monkeypatch):
    def use(script):
        (tmp_path / "compiler.sh").write_text(script)
        monkeypatch.setenv("CXX", f"sh {tmp_path / 'compiler.sh'}")

    return use


WRITES_JUNK = 'for last; do :; done; echo junk > "$last"'


def test_missing_compiler(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match=r"no-such-compiler.*set CXX"):
        load_kernels()


def test_failed_build_gives_one_line_and_leaves_nothing(cache, use_compiler):
    use_compiler(WRITES_JUNK + r"; printf 'In x.h:\nx.h:1: error: oops\n  ^\n' >&2; exit 1")
    with pytest.raises(BuildError) as caught:
        load_kernels()
    assert str(caught.value) == "'sh' failed to build the CPU kernels: x.h:1: error: oops"
    assert not list(cache.iterdir())


def test_unwritable_cache(cache):
    cache.parent.touch()
    with pytest.raises(BuildError, match="JAXSERVE_CACHE_DIR"):
        load_kernels()


def test_damaged_library(cache, use_compiler):
    use_compiler(WRITES_JUNK)
    with pytest.raises(BuildError, match=f"delete to rebuild.*{cache}"):
        load_kernels()


def test_cached_build_needs_no_compiler(cache, use_compiler):
    use_compiler(WRITES_JUNK)
    library = build.build_library(portable=False)
    use_compiler("exit 1")
    assert build.build_library(portable=False) == library
    assert list(cache.iterdir()) == [library]


def test_another_source_jaxlib_or_cpu_is_built_anew(cache, use_compiler, tmp_path, monkeypatch):
    use_compiler(WRITES_JUNK)
    monkeypatch.setattr(build, "_SOURCES", tmp_path)
    changes = [
        lambda: (tmp_path / "simd.h").write_text("one"),
        lambda: (tmp_path / "simd.h").write_text("two"),
        lambda: monkeypatch.setattr("jaxlib.__version__", "0.0.0"),
        lambda: monkeypatch.setattr(build, "cpu_features", lambda: "another"),
    ]
    for change in changes:
        change()
        build.build_library(portable=False)
    assert len(list(cache.iterdir())) == len(changes)


def test_a_library_that_was_cut_short_is_built_again(cache, use_compiler):
    use_compiler(WRITES_JUNK)
    build.build_library(portable=False).write_text("ju")
    assert build.build_library(portable=False).read_text() == "junk\n"


def test_a_build_says_that_it_is_running(cache, use_compiler, capsys):
    use_compiler(WRITES_JUNK)
    for expected in (True, False):
        build.build_library(portable=False)
        assert ("Building the CPU kernels" in capsys.readouterr().err) == expected
