package run

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sendling/sendling/cmd/sendling/internal/run/child"
	"github.com/sendling/sendling/cmd/sendling/internal/run/sandbox"
)

// planIsolation may give the command another TMPDIR.
func (s *session) planIsolation(cfg *configuration, command *child.Command) (*sandbox.Plan, error) {
	directory, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	policy := sandbox.Policy{
		Hidden: cfg.inventory.places(secretFile), ReadOnly: cfg.inventory.places(publicFile, program),
		Sockets: append(cfg.inventory.places(socket), s.engineSockets()...), Needed: []string{s.folder},
	}
	for _, path := range s.Hide {
		policy.Hidden = append(policy.Hidden, resolve(directory, path))
	}
	// These are protected only if they exist.
	executable, _ := os.Executable()
	others := []string{s.ConfigPath, executable}
	if cfg.audit != "stderr" {
		others = append(others, cfg.audit)
	}
	lists := []string{"SSL_CERT_FILE", "SSL_CERT_DIR"}
	if len(cfg.inventory.of(program)) > 0 {
		// A source's program may run others.
		lists = append(lists, "PATH")
	}
	for _, name := range lists {
		value, _ := s.environ.lookup(name)
		others = append(others, filepath.SplitList(value)...)
	}
	for _, path := range others {
		if info, err := os.Stat(path); err == nil && (info.IsDir() || info.Mode().IsRegular()) {
			policy.ReadOnly = append(policy.ReadOnly, resolve(directory, path))
		}
	}
	plan, err := policy.Resolve()
	if err != nil {
		return nil, err
	}
	if names := plan.Veils[plan.Directory]; len(names) > 0 {
		s.console.say("warning: to hide %s, the working directory takes no new entries; keep secrets in a folder of their own",
			strings.Join(slices.Compact(slices.Sorted(slices.Values(names))), " and "))
	}
	if temporary, _ := filepath.EvalSymlinks(filepath.Dir(s.folder)); len(plan.Veils[temporary]) > 0 {
		command.Env = environment(command.Env).with(s.folder, "TMPDIR")
	}
	return plan, nil
}

// engineSockets lists the sockets of container engines and agents that may lie outside /run.
func (s *session) engineSockets() (paths []string) {
	for _, name := range []string{"DOCKER_HOST", "CONTAINER_HOST", "CONTAINERD_ADDRESS", "CONTAINER_RUNTIME_ENDPOINT", "BUILDKIT_HOST", "SSH_AUTH_SOCK"} {
		value, _ := s.environ.lookup(name)
		paths = append(paths, strings.TrimPrefix(value, "unix://"))
	}
	home, _ := s.environ.lookup("HOME")
	runtime, _ := s.environ.lookup("XDG_RUNTIME_DIR")
	paths = append(paths, "/var/run/docker.sock", "/var/lib/incus/unix.socket", "/var/snap/lxd/common/lxd/unix.socket",
		home+"/.docker/run/docker.sock", home+"/.docker/desktop/docker.sock",
		runtime+"/docker.sock", runtime+"/podman/podman.sock", runtime+"/bus", runtime+"/systemd/private")
	return slices.DeleteFunc(paths, func(path string) bool { return !filepath.IsAbs(path) })
}
