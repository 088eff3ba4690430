package demo

import (
	_ "embed"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/sendling/sendling/sds"
)

//go:embed sds.yaml
var tokenServerTemplate string

// startTokenServer serves the files in the stage's folder to this user alone.
func (s *stage) startTokenServer(log *slog.Logger) error {
	config := strings.Replace(tokenServerTemplate, "{{.}}", strconv.Itoa(os.Geteuid()), 1)
	if err := s.store("sds.yaml", []byte(config)); err != nil {
		return err
	}
	server, err := sds.Start(filepath.Join(s.folder, "sds.yaml"), sds.Options{Logger: log})
	if err != nil {
		return err
	}
	s.stops = append(s.stops, server.Close)
	s.addresses.SDSSocket = server.Addrs()[0].String()
	return nil
}

// store replaces a file in one step, as a secret's issuer should.
func (s *stage) store(name string, content []byte) error {
	path := filepath.Join(s.folder, name)
	if err := os.WriteFile(path+".new", content, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}
