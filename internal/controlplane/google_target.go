package controlplane

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"syscall"

	"github.com/sendling/sendling/internal/compile"
)

// target is a compiled target_uri.
type target struct {
	network, address string
	// authority is the calls' default one.
	authority string
}

var hostName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]*$`)

func compileTarget(s compile.Scope, uri string) (t target, ok bool) {
	switch scheme, rest, _ := strings.Cut(uri, ":"); scheme {
	case "unix":
		path, hasAuthority := strings.CutPrefix(rest, "//")
		t, ok = target{"unix", path, "localhost"}, path != "" && (!hasAuthority || path[0] == '/')
	case "unix-abstract":
		t, ok = target{"unix", "@" + rest, "localhost"}, rest != ""
	case "dns", "ipv4", "ipv6":
		t, ok = parseHostPort(strings.TrimPrefix(rest, "///"))
	default:
		t, ok = parseHostPort(uri)
	}
	if !ok {
		// The URI is not quoted, since it may have a password in it.
		s.Fail("this is not a supported target", "write HOST:PORT, dns:///HOST:PORT, unix:PATH or unix-abstract:NAME")
	}
	return t, ok
}

func parseHostPort(text string) (target, bool) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = strings.TrimSuffix(strings.TrimPrefix(text, "["), "]"), "443"
	}
	_, notIP := netip.ParseAddr(host)
	number, err := strconv.ParseUint(port, 10, 16)
	return target{"tcp", net.JoinHostPort(host, port), text}, err == nil && number > 0 && (notIP == nil || hostName.MatchString(host))
}

// isLocal reports whether the target is meant to be on this machine.
func (t target) isLocal() bool {
	host, _, _ := net.SplitHostPort(t.address)
	return t.network == "unix" || strings.EqualFold(host, "localhost") || isLoopback(t.address)
}

func isLoopback(address string) bool {
	parsed, err := netip.ParseAddrPort(address)
	return err == nil && parsed.Addr().IsLoopback()
}

// dial resolves the name afresh. With localOnly, "localhost" must really be so.
func (t target) dial(ctx context.Context, localOnly bool) (net.Conn, error) {
	var dialer net.Dialer
	if localOnly && t.network == "tcp" {
		dialer.Control = func(_, address string, _ syscall.RawConn) error {
			if !isLoopback(address) {
				return fmt.Errorf("%s is not a loopback address, so it needs ssl_credentials", address)
			}
			return nil
		}
	}
	return dialer.DialContext(ctx, t.network, t.address)
}
