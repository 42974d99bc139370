# Background jobs for .ci/run, whose output is kept apart until they end.

logs=$(mktemp -d)
declare -A running=()

# start NAME COMMAND...
start() {
  set -m # A process group of its own, which a failure elsewhere can end whole.
  (
    TIMEFORMAT="$1 took %0R s, and %0U + %0S s of CPU time"
    time "${@:2}"
  ) </dev/null >"$logs/$1" 2>&1 &
  running[$1]=$!
  set +m
}

# finish NAME...: waits for these jobs and prints their output. Fails if any did.
finish() {
  local name failed=()
  for name; do
    wait "${running[$name]}" || failed+=("$name")
    unset "running[$name]"
    echo "--- $name"
    cat "$logs/$name"
  done
  if ((${#failed[@]})); then
    echo "Failed: ${failed[*]}" >&2
    return 1
  fi
}

end_jobs() {
  local group
  for group in "${running[@]}"; do kill -- "-$group" 2>/dev/null || true; done
  rm -rf "$logs"
}
trap end_jobs EXIT
