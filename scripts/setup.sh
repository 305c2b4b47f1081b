# shellcheck shell=bash
# Sourced by the other scripts. It changes to the checkout's directory, and defines functions that install
# what a machine lacks.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# A server that root starts runs as another user, who must be able to read the tools.
umask 022
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/sbin:/sbin

MAJORS=(19 18 17 16 15 14)
# The version for whatever needs only one. dev/testkit has the same default.
export DEFAULT_MAJOR=${PGQUIET_TEST_MAJOR:-18}
# Later versions come from Debian's packages.
NEWEST_CONDA_MAJOR=18
# Installed tools live outside the checkout, which the servers' user may be unable to enter.
TOOLS=/var/tmp/pgquiet-tools-$EUID
# A conda client that pip can install.
RATTLER='py-rattler==0.30.*'

say() { printf '\n==> %s\n' "$*" >&2; }
die() { printf '%s: %s\n' "${0##*/}" "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }

can_be_root() { ((EUID == 0)) || { have sudo && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; }; }
as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

# Installs Debian packages. Returns 1 if there is no apt or no way to be root, so that the caller can try
# something else.
apt_install() {
    have apt-get && can_be_root || return 1
    say "Installing $*"
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    # Ignore a failed update: one unreachable source fails it, though the other sources may have the packages.
    as_root "${apt[@]}" update >&2 || true
    as_root "${apt[@]}" install -y --no-install-recommends "$@" >&2 || die "cannot install $*"
}

# Creates $TOOLS, and exits unless only this user can write to it. Any user can create that name in /var/tmp,
# and the scripts run the programs in it.
claim_tools_folder() {
    mkdir "$TOOLS" 2>/dev/null || true
    [[ -d $TOOLS && ! -L $TOOLS && -O $TOOLS ]] ||
        die "$TOOLS is not a folder that you own; have its owner or root remove it"
    [[ -z $(find "$TOOLS" -maxdepth 0 -perm /022) ]] ||
        die "other users can write to $TOOLS; remove it and run this again"
}

# install_once NAME COMMAND...: fills $TOOLS/NAME by running `COMMAND... FOLDER`, unless that was done before.
# An installation cannot be moved afterwards, so it is made in place, and the file .complete marks it as
# finished.
install_once() {
    local folder=$TOOLS/$1 lock
    shift
    claim_tools_folder
    exec {lock}>"$folder.lock"
    flock "$lock"
    if [[ ! -e $folder/.complete ]]; then
        say "Installing $folder"
        rm -rf "$folder"
        "$@" "$folder" >&2
        touch "$folder/.complete"
    fi
    exec {lock}>&-
}

# pip_install PACKAGE... FOLDER
pip_install() {
    local folder=${!#} packages=("${@:1:$#-1}")
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3 python3-venv ca-certificates ||
        die "Python's venv is needed; as root, run: apt-get install python3-venv"
    python3 -m venv "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check "${packages[@]}"
}

# conda_install PACKAGE... FOLDER
conda_install() {
    local folder=${!#} packages=("${@:1:$#-1}")
    if have micromamba; then
        micromamba create --quiet --yes --prefix "$folder" --override-channels \
            --channel conda-forge "${packages[@]}"
    else
        install_once rattler pip_install "$RATTLER"
        "$TOOLS/rattler/bin/python" scripts/conda_install.py "$folder" "${packages[@]}"
    fi
}

# Prints the address from which this machine gets its Debian release, or nothing on another system.
debian_mirror() (
    # shellcheck source=/dev/null
    source /etc/os-release
    if [[ $ID == debian ]]; then
        # shellcheck disable=SC2016
        apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $VERSION_CODENAME" 'Component: main' |
            sed -n 1p
    fi
)

# debian_install MIRROR MAJOR FOLDER: unpacks PostgreSQL from Debian unstable or experimental into FOLDER. Those
# programs need a newer C library than a stable release has, so their libraries are unpacked beside them, and each
# program is pointed at those. apt works in a folder of its own, and this machine's packages stay as they are.
debian_install() (
    mirror=$1 major=$2 folder=$3
    state=$(mktemp -d)
    trap 'rm -rf "$state"' EXIT
    cd "$state"
    mkdir -p lists/partial archives/partial empty
    touch status
    for suite in unstable experimental; do
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg target=Packages] $mirror $suite main"
    done >sources.list
    printf 'Package: src:postgresql-%s\nPin: version *\nPin-Priority: 990\n' "$major" >preferences
    options=(-qq -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
        -o "Dir::Etc::SourceList=$state/sources.list" -o "Dir::Etc::SourceParts=$state/empty"
        -o "Dir::Etc::Preferences=$state/preferences" -o "Dir::Etc::PreferencesParts=$state/empty"
        -o "Dir::Cache::pkgcache=$state/pkgcache.bin" -o "APT::Sandbox::User=$(id -un)")
    apt-get "${options[@]}" update --error-on=any

    programs=("postgresql-$major" "postgresql-client-$major")
    mapfile -t libraries < <(apt-cache "${options[@]}" depends "${programs[@]}" |
        awk '$1 == "Depends:" && $2 ~ /^z?lib/ { print $2 }')
    apt-get "${options[@]}" install --yes --download-only --no-install-recommends "${libraries[@]}" patchelf
    apt-get "${options[@]}" download "${programs[@]}" "postgresql-server-dev-$major" lib{pq,lz4,zstd}-dev
    for package in ./*.deb archives/*.deb; do
        dpkg-deb --extract "$package" "$folder"
    done

    ln -s "usr/lib/postgresql/$major/bin" "$folder/bin"
    # The extension uses the server's compression libraries.
    ln -s "$folder"/usr/include/{lz4,zstd}*.h "$folder/usr/include/postgresql/$major/server"
    loader=$(echo "$folder"/usr/lib/*/ld-linux*)
    for program in "$folder"/bin/* "$folder/usr/lib/postgresql/$major"/lib/pgxs/src/test/regress/*; do
        [[ $(head -c 2 "$program") != '#!' ]] || continue
        # Unlike DT_RUNPATH, DT_RPATH also holds for the libraries that the program's libraries need.
        "$loader" --library-path "${loader%/*}" "$folder/usr/bin/patchelf" \
            --set-interpreter "$loader" --force-rpath --set-rpath "${loader%/*}" "$program"
    done
    # Debian's server has no time zone files of its own.
    [[ -e /usr/share/zoneinfo/UTC ]] || apt_install tzdata || die "as root, run: apt-get install tzdata"
    "$folder/bin/postgres" --version
)

# install_postgres MAJOR FOLDER
install_postgres() {
    local mirror
    mirror=$(debian_mirror)
    if (($1 > NEWEST_CONDA_MAJOR)) && [[ -n $mirror ]]; then
        debian_install "$mirror" "$@"
    else
        conda_install "postgresql=$1" "$2"
    fi
}

# need_postgres MAJOR...: installs each version in $TOOLS/pg<major>, unless PGQUIET_TEST_PG names other
# servers.
need_postgres() {
    local major
    for major; do
        if [[ -n ${PGQUIET_TEST_PG:-} ]]; then
            [[ -x $PGQUIET_TEST_PG/pg$major/bin/postgres ]] ||
                die "there is no $PGQUIET_TEST_PG/pg$major/bin/postgres; unset PGQUIET_TEST_PG to have it installed"
        else
            install_once "pg$major" install_postgres "$major"
        fi
    done
}

# PgBouncer comes from apt, since conda-forge has no build of it. Without it, only the test of poolers fails.
need_pgbouncer() { have pgbouncer || apt_install pgbouncer || true; }

# libfaketime gives single programs a wrong clock.
need_faketime() {
    have faketime || apt_install faketime || die "faketime is needed; as root, run: apt-get install faketime"
}

# Tests of TLS make their certificates with it.
need_openssl() { have openssl || apt_install openssl || die "openssl is needed; as root, run: apt-get install openssl"; }

need_minio() {
    install_once minio conda_install minio-server
    install_once minio-client conda_install minio-client
}

need_sshd() {
    { have ssh && have pkill && [[ -x /usr/sbin/sshd ]]; } || apt_install openssh-client openssh-server procps ||
        die "OpenSSH's client and server are needed; as root, run: apt-get install openssh-client openssh-server procps"
}

install_fake_gcs_server() {
    have go || die "Go is needed to install fake-gcs-server"
    GOBIN=$1 go install github.com/fsouza/fake-gcs-server@v1.56.1
}

need_fake_gcs_server() { install_once fake-gcs-server install_fake_gcs_server; }

install_azurite() {
    conda_install 'nodejs=22' "$1"
    PATH=$1/bin:$PATH npm install --global --prefix "$1" --silent --ignore-scripts --no-audit --no-fund azurite@3.37.0
}

need_azurite() { install_once azurite install_azurite; }

need_etcd() { install_once etcd conda_install etcd; }

# Patroni gets its own Python, since it runs as the servers' user, who may be unable to reach this user's
# Python.
install_patroni() {
    conda_install 'python=3.12' pip "$1"
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check --root-user-action=ignore \
        'patroni[etcd3,psycopg3]==4.*' psycopg-binary
}

need_patroni() { install_once patroni install_patroni; }

# need_library FOLDER MAJOR...: builds extension/ or nvwal/ and installs it into each server, unless that
# server already has a build of the same sources. nvwal/ also needs RUST_LIBRARY.
need_library() {
    local folder=$1 major sources lock
    shift
    sources=$(find "$folder" ${RUST_LIBRARY:+"$RUST_LIBRARY"} -maxdepth 1 -type f ! -name '*.o' ! -name '*.so' \
        ! -name '*.bc' -print0 | LC_ALL=C sort -z | xargs -0 cksum | sha256sum)
    claim_tools_folder
    exec {lock}>"$TOOLS/extension.lock"
    flock "$lock"
    for major; do
        local pg_config=${PGQUIET_TEST_PG:-$TOOLS}/pg$major/bin/pg_config stamp
        stamp=$("$pg_config" --pkglibdir)/pgquiet-$folder.sources
        if [[ ! -e $stamp || $(<"$stamp") != "$sources" ]]; then
            say "Building $folder/ for PostgreSQL $major"
            install_library "$folder" "$pg_config" >&2
            echo "$sources" >"$stamp"
        fi
    done
    exec {lock}>&-
}

need_extension() { need_library extension "$@"; }

# need_nvwal PROFILE MAJOR...: installs nvwal/ into each server. The nvwal-ffi package must already be built
# in that Cargo profile.
need_nvwal() { RUST_LIBRARY=$(target_folder)/$1/libnvwal_ffi.a need_library nvwal "${@:2}"; }

# Builds the libraries and programs together with the tests, so that all get the same Cargo features and no
# crate is compiled twice.
build_for_tests() { cargo build --workspace --lib --tests --locked; }

# need_nvwal_for_tests MAJOR...
need_nvwal_for_tests() {
    build_for_tests
    need_nvwal debug "$@"
}

# write_missing_headers FOLDER: writes xlocale.h, which the headers of conda's PostgreSQL include and glibc no
# longer has.
write_missing_headers() {
    mkdir -p "$1"
    echo '#include <locale.h>' >"$1/xlocale.h"
}

# install_library FOLDER PG_CONFIG: builds a C module and installs it into a server. Each file is renamed into
# place, because servers of other test runs may be loading it.
install_library() (
    folder=$1
    shift
    have make || apt_install make || die "make is needed; as root, run: apt-get install make"
    build=$(mktemp -d)
    trap 'rm -rf "$build"' EXIT
    # Build in a copy, so that make cannot pick up objects from a build in the checkout.
    cp "$folder"/{Makefile,*.[ch],*.control,*.map,*.sql} "$build"
    write_missing_headers "$build"
    # conda's pg_config names a compiler, a warning flag and an LLVM that only conda's build machine had, so
    # all three are overridden.
    flags=$("$1" --cflags | sed 's/-Wmissing-variable-declarations//')
    flags+=" -Werror -Wall -Wextra -Wno-unused-parameter -isystem $("$1" --includedir-server)"
    make --silent --jobs="$(nproc)" -C "$build" install DESTDIR="$build/staged" \
        PG_CONFIG="$1" CC=cc with_llvm=no CFLAGS="$flags"
    find "$build/staged" -type f -printf '/%P\n' | while read -r file; do
        cp "$build/staged$file" "$file.new"
        mv "$file.new" "$file"
    done
)

have_libpq() { pkg-config --exists libpq 2>/dev/null; }

need_build_tools() {
    have cargo || die "cargo is not on PATH; install Rust first"
    local missing=()
    have cc || missing+=(gcc libc6-dev)
    have pkg-config || missing+=(pkg-config)
    have_libpq || missing+=(libpq-dev)
    if ((${#missing[@]} == 0)) || apt_install "${missing[@]}"; then
        return
    fi

    have cc || die "a C compiler is needed; as root, run: apt-get install ${missing[*]}"
    if ! have_libpq; then
        # Without root, install conda-forge's libpq under $TOOLS and link to it there.
        install_once libpq conda_install libpq
        export PQ_LIB_DIR=$TOOLS/libpq/lib
        export RUSTFLAGS="${RUSTFLAGS:-} -C link-arg=-Wl,-rpath,$PQ_LIB_DIR"
        export RUSTDOCFLAGS="${RUSTDOCFLAGS:-} -C link-arg=-Wl,-rpath,$PQ_LIB_DIR"
    fi
}

# Installs mount and the mkfs programs if it can. A lack of root is no error here: only the tests that mount
# images need these programs, and those tests need root anyway.
need_filesystem_tools() {
    local missing=()
    have mount || missing+=(mount)
    have mkfs.ext4 || missing+=(e2fsprogs)
    have mkfs.xfs || missing+=(xfsprogs)
    have mkfs.btrfs || missing+=(btrfs-progs)
    have fusermount3 || missing+=(fuse3)
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}" || true
}

# exec_on_memory_disk COMMAND...: runs the command with TMPDIR on XFS, on a loop device in memory. Tests
# mostly create and delete clusters, which is faster there than on a virtual machine's disk. Without root or
# enough memory, or if the caller has set TMPDIR, the command runs with TMPDIR unchanged.
exec_on_memory_disk() {
    local gigabytes=10 free_memory free_tmpfs image
    free_memory=$(awk '$1 == "MemAvailable:" { print int($2 / 2^20) }' /proc/meminfo)
    free_tmpfs=$(df --output=avail --block-size=1G /dev/shm | tail -1)
    if [[ -n ${TMPDIR:-} || ! -w /dev/loop-control ]] || ((EUID != 0)) || ! have mkfs.xfs ||
        ((free_memory < gigabytes + 4 || free_tmpfs < gigabytes + 2)) || ! unshare --mount true; then
        exec "$@"
    fi
    image=$(mktemp --tmpdir=/dev/shm)
    truncate --size="${gigabytes}G" "$image"
    mkfs.xfs -q -m reflink=0 "$image"
    export TMPDIR=$TOOLS/disk
    mkdir -p "$TMPDIR"
    # The mount and the image go away with the last process in this namespace.
    # shellcheck disable=SC2016
    exec unshare --mount sh -c \
        'mount -o loop "$0" "$TMPDIR" && chmod 1777 "$TMPDIR"; rm "$0"; exec "$@"' "$image" "$@"
}

is_fuse_open_to_all() { [[ -c /dev/fuse && $(stat --format=%a /dev/fuse) == *6 ]]; }
can_open_fuse_to_all() { ((EUID == 0)) && [[ -c /dev/fuse ]] && unshare --mount true; }

# fuse_wrapper: prints, one word to a line, what must precede a command so that the server's user can open /dev/fuse.
# udev lets every user do that. Where none runs, root gives the command a device node in a mount namespace of its own.
fuse_wrapper() {
    ! is_fuse_open_to_all && can_open_fuse_to_all || return 0
    mkdir -p "$TOOLS/fuse"
    # shellcheck disable=SC2016
    printf '%s\n' unshare --mount sh -c \
        'mount -t tmpfs tmpfs "$0" && mknod -m 666 "$0/fuse" c 10 229 && mount --bind "$0/fuse" /dev/fuse; exec "$@"' \
        "$TOOLS/fuse"
}

need_python() {
    have python3 || apt_install python3 || die "Python is needed; as root, run: apt-get install python3"
}

target_folder() {
    cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/'
}

# build_release PACKAGE...: builds the packages in the release profile, and sets RELEASE to the folder of the
# programs.
build_release() {
    need_build_tools
    say "Building $*"
    cargo build --release --locked "${@/#/--package=}"
    RELEASE=$(target_folder)/release
    export RELEASE
}

# Prints the bin folder of the newest supported PostgreSQL that is already on this machine, if any.
find_postgres() {
    local major bin
    claim_tools_folder
    for major in "${MAJORS[@]}"; do
        local places=("/usr/lib/postgresql/$major/bin" "/usr/pgsql-$major/bin")
        [[ ! -e $TOOLS/pg$major/.complete ]] || places+=("$TOOLS/pg$major/bin")
        [[ -z ${PGQUIET_TEST_PG:-} ]] || places+=("$PGQUIET_TEST_PG/pg$major/bin")
        for bin in "${places[@]}"; do
            if [[ -x $bin/postgres && -x $bin/pgbench ]]; then
                echo "$bin"
                return
            fi
        done
    done
}
