#!/bin/sh
# Usage: check-bucket.sh s3://BUCKET/PREFIX BUILD [options of eclad check]
# It checks PREFIX/model.onnx on PREFIX/shards/, and writes PREFIX/checks/BUILD.zarr and BUILD.html.
# It needs the extras onnx and s3, and the bucket's credentials in the environment.
place=$1 build=$2
shift 2

for _ in 1 2; do
    eclad check "$place/shards" --model "$place/model.onnx" --out "$place/checks/$build.zarr" \
        --fail-on shortcut "$@"
    code=$?
    [ "$code" -eq 3 ] || break  # After a lost connection, a second try resumes.
done
exit "$code"
