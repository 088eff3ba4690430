package e2e

import (
	"cmp"
	"io/fs"
	"os/exec"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// manualStep deals with one command of a block.
type manualStep func(w *manualWorld, command string)

// shellCommands splits a script, whose commands end with their lines unless a backslash joins those.
func shellCommands(script string) []string {
	commands := strings.Split(strings.ReplaceAll(script, "\\\n", ""), "\n")
	return slices.DeleteFunc(commands, func(command string) bool { return command == "" || command[0] == '#' })
}

// commands runs a block as it is written, with one step for each command.
func commands(steps ...manualStep) manualCheck {
	return inManualWorld(func(w *manualWorld, b manualBlock) { w.follow(b.text, steps...) })
}

func (w *manualWorld) follow(script string, steps ...manualStep) {
	all := shellCommands(script)
	if len(all) != len(steps) {
		w.t.Fatalf("there are %d steps for these %d commands:\n%s", len(steps), len(all), script)
	}
	for i, command := range all {
		steps[i](w, command)
	}
}

// prints is for a command that succeeds.
func prints(parts ...string) manualStep {
	return func(w *manualWorld, command string) {
		stdout, stderr, err := w.run(command)
		if err != nil {
			w.t.Fatalf("%s: %v\n%s%s", command, err, stdout, stderr)
		}
		wantContains(w.t, "the output of "+command, stdout+stderr, parts...)
	}
}

// comesToPrint is for a client of a server that may still be starting.
func comesToPrint(part string) manualStep {
	return func(w *manualWorld, command string) {
		eventually(w.t, command+" prints "+part, func() bool {
			w.wantServersUp()
			stdout, _, err := w.run(command)
			return err == nil && strings.Contains(stdout, part)
		})
	}
}

// serves is for a command that does not end.
func serves(w *manualWorld, command string) { w.serve(command) }

// after has prepare do what the page tells its reader to, or expects of the machine.
func (step manualStep) after(prepare func(*manualWorld)) manualStep {
	return func(w *manualWorld, command string) {
		prepare(w)
		step(w, command)
	}
}

// then looks at what the command has done.
func (step manualStep) then(check func(*manualWorld)) manualStep {
	return func(w *manualWorld, command string) {
		step(w, command)
		check(w)
	}
}

// transcript runs each line that starts with "$ ", and compares what follows with the command's
// standard output, or with its standard error if it has no other.
var transcript = inManualWorld(func(w *manualWorld, b manualBlock) {
	exchanges := strings.Split("\n"+b.text, "\n$ ")
	if len(exchanges) < 2 || exchanges[0] != "" {
		w.t.Fatal("the block does not start with a command")
	}
	for _, exchange := range exchanges[1:] {
		command, shown, _ := strings.Cut(exchange, "\n")
		stdout, stderr, _ := w.run(command)
		if got := cmp.Or(stdout, stderr); strings.TrimSpace(got) != strings.TrimSpace(shown) {
			w.t.Errorf("%s printed:\n%s\nand the page shows:\n%s", command, got, shown)
		}
	}
})

// notRun is for a block that no test can run.
func notRun(reason string) manualCheck {
	return func(t *testing.T, b manualBlock) {
		t.Parallel()
		t.Log("not run:", reason)
		wantPlausibleScript(t, b.text)
	}
}

// leftOut is notRun for one command.
func leftOut(reason string) manualStep {
	return func(w *manualWorld, command string) {
		w.t.Logf("%s is not run: %s", command, reason)
		wantPlausibleScript(w.t, command)
	}
}

var (
	shellComment     = regexp.MustCompile(`\s#.*`)
	sendlingVariable = regexp.MustCompile(`\bSENDLING_[A-Z_]+`)
	checkoutPath     = regexp.MustCompile(`^(\./)?(bench|cmd|deploy|docs|e2e|examples|internal)(/[\w./-]*)?$`)
)

// wantPlausibleScript checks the syntax, and that what the script names of this project exists.
func wantPlausibleScript(t *testing.T, script string) {
	if output, err := exec.Command("sh", "-n", "-c", script).CombinedOutput(); err != nil {
		t.Errorf("sh cannot read it: %v\n%s", err, output)
	}
	for _, variable := range sendlingVariable.FindAllString(script, -1) {
		if !strings.Contains(must(readGoFiles(".", func(string) bool { return true }))(t), variable) {
			t.Errorf("nothing reads $%s", variable)
		}
	}
	for _, command := range shellCommands(script) {
		words := strings.Fields(shellComment.ReplaceAllString(command, ""))
		for _, word := range words {
			if folder := strings.TrimSuffix(word, "/..."); checkoutPath.MatchString(folder) && strings.Contains(word, "/") {
				if _, err := fs.Stat(checkout, path.Clean(folder)); err != nil {
					t.Errorf("%s: %v", command, err)
				}
			}
		}
		words = slices.DeleteFunc(words, func(word string) bool { return word == "sudo" || strings.Contains(word, "=") && word[0] != '-' })
		if len(words) == 0 {
			continue
		}
		switch path.Base(words[0]) {
		case "sendling":
			wantKnownFlags(t, words[1:])
		case "make":
			wantMakeTargets(t, words[1:])
		case "go":
			wantKnownToGoCommand(t, words[1:])
		}
	}
}

// wantKnownFlags relies on --help, which comes after the flags are parsed and before anything is done.
func wantKnownFlags(t *testing.T, args []string) {
	if end := slices.IndexFunc(args, func(arg string) bool { return arg == "--" || arg == "|" || arg == ">" }); end >= 0 {
		args = args[:end]
	}
	output, code := run(t, slices.Concat(args, []string{"--help"})...)
	wantEqual(t, "the exit code of "+strings.Join(args, " ")+", which says "+output, code, 0)
	if len(args) > 0 && args[0][0] != '-' {
		wantContains(t, "the help", output, "Usage:\n  sendling "+args[0])
	}
}

func wantMakeTargets(t *testing.T, targets []string) {
	makefile := string(must(fs.ReadFile(checkout, "Makefile"))(t))
	for _, target := range targets {
		if !strings.Contains(makefile, "\n"+target+":") {
			t.Errorf("the Makefile has no target %s", target)
		}
	}
}

var (
	goTestName  = regexp.MustCompile(`(?m)^func ((?:Test|Fuzz|Benchmark)\w*)\(`)
	flagsOfGo   = strings.Fields("bench benchtime count fuzz fuzzminimizetime fuzztime list o parallel race run timeout trimpath v")
	goSelectors = []string{"-run", "-fuzz", "-list"}
)

// wantKnownToGoCommand looks in the command's packages for the tests that it selects, and for its own flags.
func wantKnownToGoCommand(t *testing.T, args []string) {
	var source string
	for _, arg := range args {
		if strings.HasPrefix(arg, "./") {
			source += must(readGoFiles(path.Clean(strings.TrimSuffix(arg, "/...")), func(string) bool { return true }))(t)
		}
	}
	for i, arg := range args {
		name, isFlag := strings.CutPrefix(arg, "-")
		name, _, _ = strings.Cut(name, "=")
		if isFlag && !slices.Contains(flagsOfGo, name) && !strings.Contains(source, `"`+name+`"`) {
			t.Errorf("go %s: no package has the flag %s", args, arg)
		}
		if !slices.Contains(goSelectors, arg) {
			continue
		}
		pattern, _, _ := strings.Cut(strings.Trim(args[i+1], `'"`), "/")
		selects := must(regexp.Compile(pattern))(t)
		if pattern != "^$" && !slices.ContainsFunc(goTestName.FindAllStringSubmatch(source, -1), func(test []string) bool { return selects.MatchString(test[1]) }) {
			t.Errorf("go %s: no test matches %s", args, pattern)
		}
	}
}
