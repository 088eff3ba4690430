package e2e

import (
	"debug/buildinfo"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// packagingFile returns a file of the repository.
func packagingFile(t *testing.T, name string) string {
	t.Helper()
	return string(must(os.ReadFile(filepath.Join("..", name)))(t))
}

// packagingRun returns all that a command prints, and needs it to succeed.
func packagingRun(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	said, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, said)
	}
	return string(said)
}

// packagingMatch returns the pattern's group.
func packagingMatch(t *testing.T, pattern, text string) string {
	t.Helper()
	found := regexp.MustCompile(pattern).FindStringSubmatch(text)
	if found == nil {
		t.Fatalf("nothing matches %s in:\n%s", pattern, text)
	}
	return found[1]
}

func TestPackagingTheImageIsBuiltByTheMakefile(t *testing.T) {
	t.Parallel()
	dockerfile := packagingFile(t, "Dockerfile")
	target := packagingMatch(t, `(?m)^RUN .*\bmake (\S+)$`, dockerfile)
	recipe := packagingRun(t, exec.Command(needRunProgram(t, "make"), "-C", "..", "--dry-run", target, "VERSION=v9.8.7"))
	wantContains(t, "the recipe", recipe, "CGO_ENABLED=0 go build -trimpath", "=v9.8.7")
	wantContains(t, "the Dockerfile", dockerfile,
		"FROM --platform=$BUILDPLATFORM golang:"+packagingMatch(t, `(?m)^go (\d+\.\d+)`, packagingFile(t, "go.mod"))+" ",
		"install -D "+packagingMatch(t, ` -o (\S+)`, recipe)+" /image"+packagingMatch(t, `ENTRYPOINT \["(.*?)"`, dockerfile)+" ")
	// The linker passes over a variable that does not exist.
	wantContains(t, "the version's source", packagingFile(t, "internal/version/version.go"),
		"\nvar "+packagingMatch(t, `/internal/version\.(\w+)=`, recipe)+" string\n")

	admitted := strings.Split(packagingFile(t, ".dockerignore"), "\n")
	packages := must(exec.Command("go", "list", "-deps", "-f", "{{if and .Module .Module.Main}}{{.ImportPath}}{{end}}", "../cmd/sendling").Output())(t)
	for path := range strings.FieldsSeq(string(packages)) {
		if folder := packagingMatch(t, `/sendling/([^/]+)`, path); !slices.Contains(admitted, "!"+folder) {
			t.Fatalf("the build needs %s, which .dockerignore leaves out", folder)
		}
	}
}

func TestPackagingNoticesCoverEveryModuleOfTheBinary(t *testing.T) {
	t.Parallel()
	script := exec.Command(needRunProgram(t, "bash"), "scripts/notices")
	script.Dir = ".."
	notices := packagingRun(t, script)
	wantContains(t, "the notices", notices, "==== go go1.", "Apache License")
	for _, module := range must(buildinfo.ReadFile(must(buildSendling())(t)))(t).Deps {
		if !strings.Contains(notices, "==== "+module.Path+" "+module.Version+": ") {
			t.Errorf("no licence of %s", module.Path)
		}
	}
}

func TestPackagingBashCompletes(t *testing.T) {
	t.Parallel()
	const library = "/usr/share/bash-completion/bash_completion"
	if _, err := os.Stat(library); err != nil && os.Getenv("CI") != "" {
		t.Fatal(err)
	} else if err != nil {
		t.Skip("this test needs the package bash-completion")
	}
	// This sets what readline does on a press of the tab key, and calls the function that the script registered.
	bash := exec.Command(needRunProgram(t, "bash"), "--norc", "-c", `
source "$0"
source <(sendling completion bash)
compopt() { :; }
read -r -a registered < <(complete -p sendling)
for COMP_LINE; do
	read -r -a COMP_WORDS <<<"$COMP_LINE"
	COMP_POINT=${#COMP_LINE} COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) COMPREPLY=()
	"${registered[-2]}"
	echo "${COMPREPLY[*]%% *}"
done`, library, "sendling co", "sendling config p", "sendling run --iso", "sendling --mode v", "sendling mesh --role w", "sendling sds -l tr", "sendling completion f")
	bash.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0", "BASH_COMPLETION_COMPAT_DIR="+t.TempDir(),
		"PATH="+filepath.Dir(must(buildSendling())(t))+":"+os.Getenv("PATH"))
	wantEqual(t, "the completions", packagingRun(t, bash), "completion config\nprint\n--isolate\nvalidate\nwaypoint\ntrace\nfish\n")

	said, err := sendling(t, "completion", "csh").CombinedOutput()
	wantEqual(t, "an unknown shell is an error", err != nil, true)
	wantContains(t, "the error", string(said), "bash, zsh or fish")
}
