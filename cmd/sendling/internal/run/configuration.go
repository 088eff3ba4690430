package run

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/userpath"
)

const (
	defaultCaller = "sendling-run"
	freePort      = "127.0.0.1:0"
	everyHost     = "*:*"
	// These variables exist only for the proxy, and name their secrets too. Nobody is given the
	// second password, which is that of the file's other callers.
	passwordVariable = "SENDLING_RUN_PASSWORD"
	lockedVariable   = "SENDLING_RUN_LOCKED"
)

// configuration is a short file, as it was changed for one command.
type configuration struct {
	bootstrap *config.Bootstrap
	file      *egressv1.File
	// directory is where the file's relative paths start.
	directory string
	// inventory is of the file as it was written, so that it covers secrets that this run does not use.
	inventory *inventory
	caller    string
	overlay   map[string]string
	// audit is stderr, a file, or empty.
	audit string
	// learns is true if the entry for every host is ours.
	learns bool
}

func (s *session) readConfiguration() (*configuration, error) {
	directory, err := compile.Absolute(filepath.Dir(s.ConfigPath))
	if err != nil {
		return nil, err
	}
	cfg := &configuration{
		directory: directory, caller: cmp.Or(s.Caller, defaultCaller),
		overlay: map[string]string{passwordVariable: rand.Text(), lockedVariable: rand.Text()},
	}
	var refusal error
	cfg.bootstrap, err = config.Read(config.Source{Path: s.ConfigPath, EditShortFile: func(file *egressv1.File) {
		cfg.file, cfg.inventory = file, takeInventory(file, directory, s.environ)
		refusal = s.edit(cfg)
	}})
	if err == nil && !cfg.bootstrap.IsShortFile() {
		err = fmt.Errorf("%s is not a short file, with secrets and upstreams; write one as in docs/egress.md, or serve an Envoy bootstrap with sendling -c", s.ConfigPath)
	}
	return cfg, cmp.Or(err, refusal)
}

func (s *session) edit(cfg *configuration) error {
	file := cfg.file
	if names := slices.Sorted(maps.Keys(file.GetCallers())); s.Caller != "" && len(names) > 0 && !slices.Contains(names, s.Caller) {
		return fmt.Errorf("--caller: %s has no caller named %q; give one of %s", s.ConfigPath, s.Caller, strings.Join(names, ", "))
	}
	file.Listen, file.Tls, file.ClientCa = freePort, nil, ""
	if file.Admin = cmp.Or(file.GetAdmin(), freePort); !s.Admin {
		file.Admin = ""
	}
	cfg.audit, file.Audit = cfg.auditDestination(s.Audit), "stdout"
	if file.GetIntercept().GetCa() == nil {
		file.Intercept = &egressv1.Intercept{WriteCa: filepath.Join(s.folder, "ca.pem")}
	}
	cfg.keepOneCaller()
	if s.Learn && !slices.ContainsFunc(file.GetUpstreams(), func(u *egressv1.Upstream) bool { return u.GetHost() == everyHost && cfg.applies(u) }) {
		file.Upstreams, cfg.learns = append(file.Upstreams, &egressv1.Upstream{Host: everyHost}), true
	}
	// The command must not be able to put a program of its own earlier in PATH.
	visit(file, func(_ []string, msg proto.Message) {
		if command, ok := msg.(*secretsv1.Command); ok && len(command.GetRun()) > 0 {
			if program, err := findProgram(command.Run[0], cfg.directory); err == nil {
				command.Run[0] = program
			}
		}
	})
	return nil
}

// auditDestination keeps the lines out of the command's standard output.
func (c *configuration) auditDestination(flag string) string {
	switch where := cmp.Or(flag, c.file.GetAudit()); {
	case where == "" || where == "off" || where == "false":
		return ""
	case where == "stdout" || where == "stderr" || where == "/dev/stdout" || where == "/dev/stderr":
		return "stderr"
	case flag != "":
		return flag
	default:
		return userpath.Resolve(c.directory, where)
	}
}

func (c *configuration) applies(u *egressv1.Upstream) bool {
	return len(u.GetCallers()) == 0 || slices.Contains(u.GetCallers(), c.caller)
}

// keepOneCaller leaves the others their names and their entries' places, so that errors and
// refusals still point at the right line, but none of their secrets.
func (c *configuration) keepOneCaller() {
	file := c.file
	for i, u := range file.GetUpstreams() {
		if !c.applies(u) {
			file.Upstreams[i] = &egressv1.Upstream{Host: u.GetHost(), Callers: u.GetCallers(), Plaintext: u.GetPlaintext()}
		}
	}
	callers := map[string]*egressv1.Caller{c.caller: {Proof: &egressv1.Caller_Password{Password: passwordVariable}}}
	for name := range file.GetCallers() {
		if name != c.caller {
			callers[name] = &egressv1.Caller{Proof: &egressv1.Caller_Password{Password: lockedVariable}}
		}
	}
	file.Callers = callers
	if file.Secrets == nil {
		file.Secrets = make(map[string]*secretsv1.Source)
	}
	for name := range c.overlay {
		file.Secrets[name] = &secretsv1.Source{Kind: &secretsv1.Source_Env{Env: name}}
	}
	// While a name is misspelt, the compiler needs all the others to suggest one.
	if used := c.usedSecrets(); !slices.ContainsFunc(used, func(name string) bool { return file.Secrets[name] == nil }) {
		maps.DeleteFunc(file.Secrets, func(name string, _ *secretsv1.Source) bool { return !slices.Contains(used, name) })
	}
}
