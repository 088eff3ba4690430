package run

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
)

// warnOfExposure names each secret that the command could still get, and how.
func (s *session) warnOfExposure(cfg *configuration) {
	if s.Isolate {
		for _, i := range cfg.inventory.of(program) {
			s.console.say("warning: the command can run %s too, which gives %s; pass --hide for the files that it reads", i.where, i.subject())
		}
		return
	}
	var subjects []string
	ways := make(map[string][]string)
	for _, i := range cfg.inventory.of(secretVariable, secretFile, program, socket, server) {
		if ways[i.subject()] == nil {
			subjects = append(subjects, i.subject())
		}
		ways[i.subject()] = append(ways[i.subject()], i.way())
	}
	for _, subject := range subjects {
		s.console.say("warning: the command can still get %s: it can %s", subject, strings.Join(ways[subject], ", or "))
	}
	if files := cfg.inventory.places(secretFile, publicFile); len(files) > 0 {
		s.console.say("warning: the proxy follows %s; if the command can write there, it can put a link to another secret in a secret's place, or a CA of its own in a ca file",
			strings.Join(slices.Compact(slices.Sorted(slices.Values(files))), ", "))
	}
	for _, u := range cfg.file.GetUpstreams() {
		if u.GetLocalPort() != "" {
			s.console.say("warning: local_port %s asks for no password, so any process on this host can use it", u.GetLocalPort())
		}
	}
	if len(subjects) == 0 {
		return
	}
	if os.Geteuid() == 0 {
		s.console.say("warning: as root, the command may also read every secret from this process")
	}
	if runtime.GOOS == "linux" {
		s.console.say("pass --isolate to close these ways")
	}
}

func (i item) subject() string {
	if i.named {
		return fmt.Sprintf("secret %q", i.owner)
	}
	return "the key of " + i.owner
}

func (i item) way() string {
	switch i.kind {
	case secretVariable:
		return fmt.Sprintf("read $%s in another process of this user's, such as the shell that set it", i.where)
	case program:
		return "run " + i.where
	case socket, server:
		return "ask " + i.where
	default:
		return "read " + i.where
	}
}
