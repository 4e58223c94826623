# Sourced by the scripts beside it. `prepare NAME [EXTRA...]` makes the virtual environment
# .venv/NAME from `python3`, installs this checkout in it, and sets $root and $venv.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

prepare() {
    venv=$root/.venv/$1
    shift
    if nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; then
        set -- "$@" cuda
    fi
    local extras wanted
    extras=$(IFS=,; echo "$*")
    wanted="$root $extras $(cksum < "$root/pyproject.toml")"
    if [ "$(cat "$venv/installed" 2>/dev/null)" = "$wanted" ]; then
        return
    fi
    python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("python3 must be 3.11 or later")'
    echo "Installing into $venv" >&2
    # One that no earlier call finished is added to, so that CI can start from a plain install.
    python3 -m venv $([ -e "$venv/installed" ] && echo --clear) "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile \
        --editable "$root${extras:+[$extras]}" >&2
    echo "$wanted" > "$venv/installed"
}
