package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/sendling/sendling/bench/internal/report"
)

const module = "github.com/sendling/sendling"

// product is the name of a program, and the start of its configurations' names.
type product string

const (
	sendling product = "sendling"
	haproxy  product = "haproxy"
	nginx    product = "nginx"
	caddy    product = "caddy"
	traefik  product = "traefik"
)

// contender is one binary of a product.
type contender struct {
	product      product
	name, binary string
	role         report.Role
}

func (c contender) command(config string, params parameters) []string {
	switch c.product {
	case haproxy:
		return []string{c.binary, "-db", "-f", config}
	case nginx:
		return []string{c.binary, "-e", "stderr", "-p", filepath.Dir(config), "-c", config}
	case caddy:
		return []string{c.binary, "run", "--adapter", "caddyfile", "--config", config}
	case traefik:
		return []string{
			c.binary, "--global.checknewversion=false", "--global.sendanonymoususage=false", "--experimental.fastproxy=true",
			"--entrypoints.gateway.address=" + loopback(params.Port), "--providers.file.filename=" + config, "--providers.file.watch=false",
			"--serverstransport.maxidleconnsperhost=256",
		}
	default:
		return []string{c.binary, "-c", config, "--concurrency", strconv.Itoa(params.Cores), "-l", "warning"}
	}
}

func findPeer(name product) (contender, error) {
	peers := []contender{
		{product: haproxy, name: "HAProxy", role: report.Peer}, {product: nginx, name: "nginx", role: report.Peer},
		{product: caddy, name: "Caddy", role: report.Reference}, {product: traefik, name: "Traefik", role: report.Reference},
	}
	i := slices.IndexFunc(peers, func(c contender) bool { return c.product == name })
	if i < 0 {
		return contender{}, fmt.Errorf("there is no peer %q; choose from haproxy, nginx, caddy and traefik", name)
	}
	var err error
	if peers[i].binary, err = exec.LookPath(string(name)); err != nil {
		return contender{}, fmt.Errorf("%s is not on PATH; install it, and on Debian add /usr/sbin to PATH", name)
	}
	return peers[i], nil
}

func findPeers(list string) (peers []contender, err error) {
	if list == "none" {
		return nil, nil
	}
	if list == "" {
		list = "haproxy,nginx"
		for _, optional := range []product{caddy, traefik} {
			if _, err := findPeer(optional); err == nil {
				list += "," + string(optional)
			}
		}
	}
	for name := range strings.SplitSeq(list, ",") {
		peer, err := findPeer(product(name))
		if err != nil {
			return nil, err
		}
		peers = append(peers, peer)
	}
	return peers, nil
}

// findSubjects builds this checkout into dir if no binary is given.
func findSubjects(ctx context.Context, binaries []string, dir string) (subjects []contender, err error) {
	if len(binaries) == 0 {
		binaries = []string{filepath.Join(dir, "sendling")}
		build := exec.CommandContext(ctx, "go", "build", "-trimpath", "-o", binaries[0], module+"/cmd/sendling")
		build.Env = append(os.Environ(), "CGO_ENABLED=0")
		if output, err := build.CombinedOutput(); err != nil {
			return nil, fmt.Errorf("go build: %w\n%s", err, output)
		}
	}
	for i, binary := range binaries {
		c := contender{product: sendling, name: "Sendling", role: report.Subject}
		if len(binaries) > 1 {
			c.name = fmt.Sprintf("%d-%s", i+1, filepath.Base(binary))
		}
		if c.binary, err = filepath.Abs(binary); err == nil {
			_, err = exec.LookPath(c.binary)
		}
		if err != nil {
			return nil, fmt.Errorf("-binary: %w", err)
		}
		subjects = append(subjects, c)
	}
	return subjects, nil
}
