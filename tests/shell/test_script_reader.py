"""The reader gives a command the words that bash gives it, or says that they are unresolved."""

import os
import shutil
import subprocess

import pytest

from ckptlaunch.common.errors import InputError
from ckptlaunch.shell.script_reader import read_shell_script
from ckptlaunch.shell.shell_state import State
from ckptlaunch.shell.shell_syntax import Source
from ckptlaunch.shell.unresolved import as_written, unresolved_names

ENVIRONMENT = {"HOME": "/home/me", "GIVEN": "from outside"}
ARGUMENTS = ("first", "second word")
AS_IN_BASH = r"""
A=1 B=2; C=x; show out/$A-$B/$C ${A}_$B.json "$A-$B/$C d" '$A' \$A "\$A \"q\" \n" a\ b $'x\ty' ~/m é$A
---
show --lr 1e-5\
  --name a\
b \
  `# a comment` \
  --json '{"a": 1}' "" [1,2] --x=1#2 {1..3} a{b,c} > /dev/null --after 1
---
E=; show ${E:-a b} "${E:-a b}" ${E-unused} ${N:-"q r"} ${N:=5} $N ${N:+--n $N} ${E:+no} $E "$E" ${N:?why}
---
M=org/Model-7B.v2; show ${M##*/} ${M#*/} ${M%.*} ${M%%-*} ${M//\//_} ${M/7B/8B} ${M,,} ${M^^} ${#M} ${M:4:5} ${M: -2}
---
a=(--x 1 # why
  "--y=a b"); a+=(--z); e=()
show "${a[@]}" ${a[@]} "${a[*]}" "${e[@]}" ${#a[@]} ${a[1]} "${a[@]:1:2}" ${e[@]+"${e[@]}"}
---
declare -A size=([small]=1 [big]=8); k=big; size[mid]=4; show ${size[$k]} ${size[mid]}
---
show "$@" $# "$1" ${3:-third} "${@:2}" $GIVEN; shift; show "$@"; set -- a b; show $2
---
T=128; G=8; B=3
show $((T / (G * B))) $(( $T % 7 )) $((-7 / 2)) $((2**10)) $((G > 4 ? 1 : 2)) $((10#08)) $(expr $T / $G)
---
i=0; ((i++)); ((i += 2)); let i=i*2; for ((j = 0; j < 2; j++)); do show $i $j; done
---
V=0,1,2; show $(echo $V | tr ',' '\n' | wc -l) $(echo "$V" | awk -F, '{print NF}') `basename /a/b.c .c` $(dirname a/b)
show next > /dev/null
---
a=(0 1); show $(IFS=,; echo "${a[*]}"); L=x,y; OLD=$IFS; IFS=,; set -- $L; IFS=$OLD; for x do show $x $L; done
---
V=0,1,2; IFS=',' read -ra ids <<< "$V"; show ${#ids[@]}
---
S=7b; if [ "$S" = 13b ]; then B=1; elif [[ $S == *7b* && -z $UNSET ]]; then B=2; else B=3; fi; show $B
[ 3 -gt 2 -a ! -n "" ] && show yes; test "$S" != 7b || show same; if ((B > 1)); then show more; fi
---
case $1 in second|"fir"*) B=1 ;; *) B=2 ;; esac; show $B
---
set -- --bs 4 --fast --model=m; while [[ $# -gt 0 ]]; do case "$1" in
  --bs) BS=$2; shift 2 ;; --model=*) M="${1#*=}"; shift ;; *) shift ;; esac; done; show $BS $M
---
set -- -g 4 -v -mname
while getopts "g:m:v" o; do case $o in g) G=$OPTARG;; m) M=$OPTARG;; v) V=1;; esac; done; show $G $M $V
---
x=outer; f() { local x=$1; show $x; y=set; return; show never; }; f inner; show $x $y; (x=sub); show $x
---
for n in 1 2 3 $(seq 4 5); do [ $n = 2 ] && continue; [ $n = 5 ] && break; show $n; done
---
ARGS="--a 1 \
  --b 2
  --c '3 4'"; ARGS+=" --d"; ARGS="$ARGS --e"; show $ARGS; eval "show $(echo $ARGS)"
---
export P=$P:/a Q=1; Q=2 show $Q $P; show $Q; unset Q; show ${Q:-gone}
---
cd /; cd tmp; show $PWD $(cd .. && pwd) "$(pwd)"
---
true | true | true
show after 2> /dev/null
true | true | true  # and a comment

if true; then A=1; show $A > /dev/null; fi
""".strip("\n").split("\n---\n")
AS_IN_BASH.append("show one \\ \ntrue")


def read(text, folder="/"):
    state = State(inherited=ENVIRONMENT, folder=str(folder), arguments=("job.sh", *ARGUMENTS))
    return read_shell_script(Source(text, "job.sh"), state, is_wanted="show".__eq__, cards=lambda: None)


def words_of(text):
    return [[word.text for word in each.words[1:]] for each in read(text).invocations]


@pytest.mark.skipif(not shutil.which("bash"), reason="it is the reference")
@pytest.mark.parametrize("text", AS_IN_BASH, ids=range(len(AS_IN_BASH)))
def test_words_are_those_of_bash(text):
    show = r"""exec 3>&1; show() { printf '%s\0' "$@" >&3; printf '\1' >&3; }"""
    done = subprocess.run(
        ["bash", "-c", f"{show}\n{text}", "job.sh", *ARGUMENTS],
        env=ENVIRONMENT | {"PATH": os.environ["PATH"]},
        capture_output=True,
        text=True,
        check=True,
    )
    assert words_of(text) == [call.split("\0")[:-1] for call in done.stdout.split("\1")[:-1]]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("show $UNSET", ["$UNSET"]),
        ("show $3", ["$3"]),
        ("show $(python pick.py --key k)", ["$(python)"]),
        ("B=$(cat size.txt); show $B", ["$B"]),
        ("B=$(<size.txt); show $B", ["$B"]),
        ("B=$(cat size.txt); C=$((B * 2)); show $C", ["$C"]),
        ("B=1; if grep -q x f; then B=2; fi; show $B", ["$B"]),
        ("B=1; grep -q x f && B=2; show $B", ["$B"]),
        ("B=1; [ -d absent ] && B=2; show $B", ["$B"]),
        ("B=1; case $(hostname) in a*) B=2;; esac; show $B", ["$B"]),
        ("B=1; while read -r line; do B=2; done < f; show $B", ["$B"]),
        ("B=1; read B; show $B", ["$B"]),
        ("B=1; printf -v B %d 2; show $B", ["$B"]),
        ("f() { B=1; grep -q x f && return; B=2; }; f; show $B", ["$B"]),
        ("M=$(cat m); show ${M##*/}", ["$M"]),
        ("A=1; show ${!A}", ["${!A}"]),
        ("show $((1 / 0))", ["$(1)"]),
    ],
)
def test_what_only_a_run_would_show_is_named(text, names):
    assert unresolved_names(" ".join(*words_of(text))) == names


def test_branches_keep_what_they_agree_on():
    text = """A="--x 1"; a=(--y 2); B=1
    if grep -q x f; then A="$A --resume"; a+=(--z); B=1; fi; command -v gcc || exit 1; show $A "${a[@]}" $B"""
    assert list(map(as_written, *words_of(text))) == ["--x", "1", "$A", "--y", "2", "$a", "1"]


def test_a_new_shell_sees_only_what_is_exported():
    (call,) = read("A=1; export B=2; C=3 nohup env D=4 bash -c 'show $A $B $C $D'").invocations
    assert [as_written(word.text) for word in call.words] == ["show", "$A", "2", "3", "4"]
    assert call.variables == {"B": "2", "C": "3", "D": "4"}


def test_a_sourced_file_gets_its_own_arguments(tmp_path):
    (tmp_path / "size.sh").write_text("SIZE=$1")
    (call,) = read("source size.sh 8b; show $SIZE $1", tmp_path).invocations
    assert [word.text for word in call.words[1:]] == ["8b", "first"]


@pytest.mark.parametrize("name", ["mamba_370m.sh", "profile_large.sh", "target_modules.sh"])
def test_a_file_that_is_only_named_like_a_set_up_is_read(name, tmp_path):
    (tmp_path / name).write_text("BATCH=64")
    (call,) = read(f"source {name}; show ${{BATCH:-1}}", tmp_path).invocations
    assert call.words[1].text == "64"


@pytest.mark.parametrize(
    "path",
    ["activate", ".venv/bin/activate", "~/.bashrc", "$CONDA/etc/profile.d/conda.sh", "$LMOD/init/bash"],
)
def test_a_file_that_sets_up_the_shell_is_only_noted(path):
    reading = read(f"source {path}")
    assert (len(reading.setup), reading.gaps) == (1, [])


def test_a_here_document_is_remembered_and_not_written(tmp_path):
    text = """N=3\ncat > a.json <<EOF\n  {"n": $N, "m": "${N}x"}\nEOF\ncat <<'EOF' > b.txt\n$N\nEOF\nshow"""
    (call,) = read(text, tmp_path).invocations
    assert call.written == {f"{tmp_path}/a.json": '  {"n": 3, "m": "3x"}\n', f"{tmp_path}/b.txt": "$N\n"}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("show \\\n  --a 1 \\\n  # --b 2 \\\n  --c 3", "job.sh:4"),
        ("show \\ \n  --a 1", "job.sh:2"),
        ("source absent.sh", "absent.sh"),
        ('eval "$(parse_yaml job.yaml)"', "$(parse_yaml)"),
        ("export $(xargs < .env)", "job.sh:1"),
    ],
)
def test_a_line_whose_effect_is_not_known_is_a_gap(text, name):
    assert [gap.name for gap in read(text).gaps] == [name]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('true\nshow "open', "job.sh:2: this cannot be read as bash"),
        ("f() { f; }; f", "nests too deeply"),
        ("A=x; while true; do A=$A$A; done", "grows past"),
        ("a=(x); while true; do a+=(${a[@]}); done", "grows past"),
    ],
)
def test_a_script_that_cannot_be_followed_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        read(text)
