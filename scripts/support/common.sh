# shellcheck shell=bash
# Sourced by the scripts beside this directory.

script=$(readlink -f "$0")
root=$(dirname "$(dirname "$script")")
BUILD_DIR=$(readlink -m "${BUILD_DIR:-$root/build}")
jobs=${JOBS:-$(nproc)}
export BUILD_DIR PYTHONPATH=$root/scripts PYTHONDONTWRITEBYTECODE=1

# Prints the comment at the top of the script, and exits with the given status.
usage() {
    sed -n '1d; /^#/!q; s/^# \?//p' "$script" >&$(($1 == 0 ? 1 : 2))
    exit "$1"
}

# reject_argument ARGUMENT
reject_argument() {
    case $1 in -h | --help) usage 0 ;; esac
    echo "$(basename "$script"): unexpected argument '$1'" >&2
    usage 2
}

# configure DIRECTORY [CMAKE OPTION...]
configure() {
    # CMake reads this variable only for a new directory, so an existing one keeps its generator.
    CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja} cmake --log-level=WARNING -S "$root" -B "$@" >/dev/null
}

# prepare TASK TARGET...: installs the task's packages and builds the targets.
prepare() {
    "$root/scripts/setup" "$1" >&2
    shift
    configure "$BUILD_DIR"
    cmake --build "$BUILD_DIR" --parallel "$jobs" --target "$@" >&2
}
