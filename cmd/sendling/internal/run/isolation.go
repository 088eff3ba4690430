package run

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sendling/sendling/cmd/sendling/internal/run/child"
	"github.com/sendling/sendling/cmd/sendling/internal/run/sandbox"
)

// narrowPath leaves the sources' programs, which run outside, only those folders of PATH that can
// be made read-only. The command keeps the whole of it.
func (s *session) narrowPath() error {
	path, _ := s.environ.lookup("PATH")
	s.sourcePath = slices.DeleteFunc(filepath.SplitList(path), func(folder string) bool { return !filepath.IsAbs(folder) || !isFolder(folder) })
	// An empty PATH would stand for the working directory.
	return os.Setenv("PATH", cmp.Or(strings.Join(s.sourcePath, string(filepath.ListSeparator)), "/usr/bin:/bin"))
}

func (s *session) startIsolated(cfg *configuration, command child.Command) (child.Process, error) {
	directory, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	plan, err := s.policy(cfg, directory).Resolve()
	if err != nil {
		return nil, err
	}
	if temporary, _ := filepath.EvalSymlinks(filepath.Dir(s.folder)); len(plan.Veils[temporary]) > 0 {
		command.Env = environment(command.Env).with(s.folder, "TMPDIR")
	}
	s.box.OpenAnnex(plan)
	home, _ := s.environ.lookup("HOME")
	home, _ = filepath.EvalSymlinks(home)
	for _, folder := range slices.Compact([]string{plan.Directory, home}) {
		effect := "nothing directly in " + folder + " can be added, replaced or removed"
		if folder == plan.Directory && plan.Annex != nil {
			effect = "what is directly in " + folder + " now cannot be replaced or removed, and what is added arrives when the command ends"
		}
		if names := slices.Compact(slices.Sorted(slices.Values(plan.Veils[folder]))); len(names) > 0 {
			s.console.say("warning: to hide %s, %s; a folder of their own for secrets avoids this", strings.Join(names, " and "), effect)
		}
	}
	return s.box.Start(plan, command)
}

func (s *session) policy(cfg *configuration, directory string) sandbox.Policy {
	policy := sandbox.Policy{
		Hidden: cfg.inventory.places(secretFile), ReadOnly: append(cfg.inventory.places(publicFile, program), s.sourcePath...),
		Sockets: append(cfg.inventory.places(socket), s.engineSockets()...), Needed: []string{s.folder},
	}
	for _, path := range s.Hide {
		path = asOpened(directory, s.environ.expandHome(path))
		if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
			s.console.say("warning: --hide: %s does not exist; check the name", path)
		}
		policy.Hidden = append(policy.Hidden, path)
	}
	// These are protected only if they exist.
	executable, _ := os.Executable()
	rootsFile, _ := s.environ.lookup("SSL_CERT_FILE")
	rootsFolders, _ := s.environ.lookup("SSL_CERT_DIR")
	others := append(filepath.SplitList(rootsFolders), rootsFile, s.ConfigPath, executable)
	if cfg.audit != "stderr" {
		others = append(others, cfg.audit)
	}
	for _, path := range others {
		if isRegular(path) || isFolder(path) {
			policy.ReadOnly = append(policy.ReadOnly, asOpened(directory, path))
		}
	}
	return policy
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
