{{/* A size such as 1.5TiB or 64Gi, in bytes. values.schema.json has checked its form. */}}
{{- define "kvferry.bytes" -}}
{{- $units := dict "K" 1024 "M" 1048576 "G" 1073741824 "T" 1099511627776 -}}
{{- mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[KMGT]" .)) | ceil | int64 -}}
{{- end -}}

{{/*
A node's memory request and limit. It takes the node's values.
A node lends less than it was asked to if its cgroup is short, so the limit covers all else that it needs too.
*/}}
{{- define "kvferry.nodeMemory" -}}
{{- $MiB := 1048576 -}}
{{- $GiB := 1073741824 -}}
{{- $lend := include "kvferry.bytes" .lend | int64 -}}
{{- $valueSize := include "kvferry.bytes" .valueSize | int64 -}}

{{- /* An index takes about 512 bytes for each value, with its key. What exceeds an eighth comes out of the lent memory. */ -}}
{{- $index := min (mul 512 (div $lend $valueSize)) (div $lend 8) -}}
{{- /* The pool file's index takes 256 more. */ -}}
{{- $index = add $index (mul 256 (div $lend $valueSize)) -}}
{{- /* Without huge pages, the page tables take 8 bytes for each 4 KiB. */ -}}
{{- $needed := add $lend $index (div $lend 512) (include "kvferry.bytes" .extraMemory) -}}

{{- /* A disk's buffers and its index, with the bounds of docs/disk.md. */ -}}
{{- if .disk.hostPath -}}
  {{- $size := include "kvferry.bytes" .disk.size | int64 -}}
  {{- $buffers := div $lend 8 | max (mul 64 $MiB) | min $GiB -}}
  {{- $largestIndex := div $lend 16 | max (mul 32 $MiB) | min (mul 512 $MiB) | add (div $size 64) -}}
  {{- $needed = add $needed $buffers (min (mul 512 (div $size $valueSize)) $largestIndex) -}}
{{- end -}}

{{- /*
A node leaves a 16th of its limit free up to 2 GiB, or a 32nd up to 4 GiB (core/memory/src/headroom.rs).
That is a 15th or a 31st of the rest.
*/ -}}
{{- $margin := div $needed 15 | min (mul 2 $GiB) | max (div $needed 31) | min (mul 4 $GiB) -}}
{{- div (add $needed $margin) $MiB | add1 }}Mi
{{- end -}}
