#!/usr/bin/env bash
# Runs `make demo` and `make test` on the last commit, as an ordinary user, in a new Debian 13 root that has only
# what the README lists. Needs root and debootstrap. The root lies in FOLDER, which is kept for the next run.
set -euo pipefail
root=$(realpath -m "${1:?usage: $0 FOLDER [COMMAND]}")
checkout=$(realpath "$(dirname "$0")/..")
packages=$(sed -n 's/^sudo apt install \([^#]*\).*/\1/p' "$checkout/README.md" | xargs | tr ' ' ,)

if [ ! -e "$root/.complete" ]; then
  debootstrap --variant=minbase --include="$packages" trixie "$root"
  chroot "$root" useradd --create-home newcomer
  # In place of rustup's download.
  cp -a "$(rustc --print sysroot)" "$root/opt/rust"
  touch "$root/.complete"
fi
# It reaches the registries as this host does.
cp -L /etc/hosts /etc/resolv.conf "$root/etc/"
cp -L /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"

home=/home/newcomer
rm -rf "${root:?}$home/kvferry"
git -C "$checkout" archive --prefix=kvferry/ HEAD | tar -x -C "$root$home"
chroot "$root" chown -R newcomer: $home

exec unshare --mount --pid --fork --kill-child bash -euc '
  mount --bind "$0" "$0" && mount -t proc proc "$0/proc" && mount --rbind /sys "$0/sys" && mount --rbind /dev "$0/dev"
  chroot --userspec newcomer "$0" env -i -C "$1/kvferry" HOME="$1" PATH=/opt/rust/bin:/usr/bin LANG=C.UTF-8 \
    PIP_CERT=/etc/ssl/certs/ca-certificates.crt sh -c "$2"
' "$root" $home "${2:-make demo && make test}"
