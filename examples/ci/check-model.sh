#!/bin/sh
# Usage: check-model.sh NEW_FOLDER DATA [options of eclad check]
out=$1
shift
mkdir "$out" || exit 2  # An old report must not pass for a new one.

for _ in 1 2; do
    eclad check "$@" --fail-on shortcut --out "$out/check.zarr" --json >"$out/check.json"
    code=$?
    [ "$code" -eq 3 ] || break  # Only a breakdown is worth a second try, which resumes.
done

case $code in
    0) echo "Passed." ;;
    1) echo "The gate refused the model. See $out/check.html." ;;
    2) echo "Not checked: correct the input." ;;
    *) echo "Not checked: the check broke down." ;;
esac
exit "$code"
