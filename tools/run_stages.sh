#!/usr/bin/env bash
# run_stages.sh SECONDS STAGE...: makes each STAGE-unlimited within the limit, whatever became of
# the others, and fails at the end if any did.
limit=$1 summary='' failed=0
shift
# timeout leaves the terminal's process group, so Ctrl-C must be passed on.
trap 'kill -INT $!; wait; exit 130' INT TERM HUP
for stage; do
  echo "== $stage"
  SECONDS=0
  # On an interrupt, pytest and the benchmark still print what they have.
  timeout --signal INT --kill-after 20 "$limit" "$MAKE" --no-print-directory "$stage-unlimited" &
  wait $!
  case $? in
    0) verdict=passed ;;
    124 | 137) verdict='TIMED OUT' failed=1 ;;
    *) verdict=FAILED failed=1 ;;
  esac
  summary+=$(printf '\n%-20s %-10s %4d s' "$stage" "$verdict" $SECONDS)
done
echo "$summary"
exit $failed
