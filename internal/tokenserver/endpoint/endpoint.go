// Package endpoint compiles and binds the token server's addresses, and reads who connects to them.
package endpoint

import (
	"io/fs"
	"net"
	"net/netip"
	"strconv"
	"strings"

	sdsv1 "github.com/sendling/sendling/api/sds/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/userpath"
)

// Protocol is what an endpoint serves.
type Protocol string

// The protocols.
const (
	SDS   Protocol = "sds"
	HTTP  Protocol = "http"
	Admin Protocol = "admin"
)

const (
	defaultSocketMode = 0o666
	// maxSocketPath is the limit of macOS, which is a little below that of Linux.
	maxSocketPath = 103
)

// Endpoint is all that is fixed once an address is bound. Equal configuration gives equal values.
type Endpoint struct {
	Protocol Protocol
	// Name is the address as it is configured.
	Name string
	TLS  bool

	network, address string
	mode             fs.FileMode
}

// IsUnix reports whether callers have peer credentials.
func (e Endpoint) IsUnix() bool { return e.network == "unix" }

// Compile reports faults of the address at s, and of the listener's other fields below parent.
// A relative path starts at directory.
func Compile(s, parent compile.Scope, protocol Protocol, cfg *sdsv1.Listener, directory string) Endpoint {
	e := Endpoint{Protocol: protocol, Name: cfg.GetListen(), TLS: cfg.GetTls() != nil, network: "tcp", address: cfg.GetListen()}
	if path, ok := strings.CutPrefix(e.Name, "unix:"); ok {
		e.network, e.address = "unix", socketPath(s, strings.TrimPrefix(path, "//"), directory)
		e.mode = socketMode(parent.Field("socket_mode"), cfg.GetSocketMode())
		return e
	}
	if cfg.GetSocketMode() != "" {
		parent.Field("socket_mode").Fail("only a Unix socket has a mode", "remove it")
	}
	host, port, err := net.SplitHostPort(e.Name)
	_, badPort := strconv.ParseUint(port, 10, 16)
	ip, _ := netip.ParseAddr(host)
	switch {
	case err != nil || badPort != nil:
		s.Fail("this is not an address", "write unix:///PATH or HOST:PORT")
	case e.TLS:
	case protocol == SDS:
		s.Fail("host:port requires tls, or secrets would cross the network in the clear", "add tls, or listen on unix:///PATH")
	case protocol == HTTP && !ip.IsLoopback():
		s.Fail("plain HTTP is served only on a Unix socket or a loopback address", "add tls, or listen on 127.0.0.1")
	}
	return e
}

func socketPath(s compile.Scope, path, directory string) string {
	if path == "" {
		s.Fail("the socket has no path", "write unix:///PATH")
	}
	path = userpath.Resolve(directory, path)
	if len(path) > maxSocketPath {
		s.Failf("choose a shorter one", "the socket's path has %d bytes, and can have %d", len(path), maxSocketPath)
	}
	return path
}

func socketMode(s compile.Scope, text string) fs.FileMode {
	if text == "" {
		return defaultSocketMode
	}
	mode, err := strconv.ParseUint(strings.TrimPrefix(text, "0o"), 8, 9)
	if err != nil {
		s.Fail("this is not a file mode", `write it in octal, as in "0660"`)
	}
	return fs.FileMode(mode)
}

// String returns what logs call the endpoint, as in "sds unix:///run/sds.sock".
func (e Endpoint) String() string { return string(e.Protocol) + " " + e.Name }
