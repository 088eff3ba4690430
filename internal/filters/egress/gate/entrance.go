package gate

import (
	"fmt"
	"strings"

	"github.com/sendling/sendling/internal/egress/audit"
	"github.com/sendling/sendling/internal/egress/destination"
	"github.com/sendling/sendling/internal/message"
)

// entrance is one way in which requests reach the gate.
type entrance interface {
	// settle fills in the destination, the scheme and the caller, as far as it gets.
	settle(req *message.Request, v *visit) *refusal
}

type proxyPort struct{ callers *callers }

func (p proxyPort) settle(req *message.Request, v *visit) (why *refusal) {
	var defaultPort uint16
	switch {
	case req.Method == "CONNECT":
	case !req.Info.StatedScheme:
		return badTarget("this port is a forward proxy, and the request names no URL",
			"Set HTTP_PROXY and HTTPS_PROXY to this address, or give the upstream a local_port.")
	case req.Scheme != "http" && req.Scheme != "https":
		return badTarget("the scheme is "+quote(req.Scheme), "Use http or https.")
	default:
		v.scheme, defaultPort = req.Scheme, destination.DefaultPort(req.Scheme)
	}
	// The codec has put the target's authority in the place of any Host.
	var err error
	if v.to, err = destination.Parse(req.Authority, defaultPort); err != nil {
		cause, fix, _ := strings.Cut(err.Error(), "; ")
		return badTarget(cause, "In the URL, "+fix+".")
	}
	v.caller, why = p.callers.identify(req)
	return why
}

type intercepted struct{}

func (intercepted) settle(req *message.Request, v *visit) *refusal {
	conn := req.Info.Conn
	if conn == nil || !v.inherit(conn.State) {
		return badTarget("the connection did not come through a gate's CONNECT",
			"Reach this listener by a cluster with the internal_upstream transport socket.")
	}
	if req.Method == "CONNECT" {
		return mismatch(audit.HostMismatch, v, "holds a CONNECT to "+quoteHost(req.Authority))
	}
	if v.scheme = "http"; conn.TLS != nil {
		v.scheme = "https"
	}
	host, err := destination.Parse(req.Authority, destination.DefaultPort(v.scheme))
	switch {
	case v.caller.hasExpired():
		return &refusal{
			status: 403, reason: audit.CallerExpired, kind: denied,
			cause:  "the token or certificate with which this tunnel was opened has expired",
			advice: "Open a new connection with a new one.",
		}
	case conn.ServerName != "" && !v.to.HasServerName(conn.ServerName):
		return mismatch(audit.ServerNameMismatch, v, "holds TLS for "+quote(conn.ServerName))
	case err != nil || host != v.to:
		return mismatch(audit.HostMismatch, v, "holds a request for "+quoteHost(req.Authority))
	case req.Info.StatedScheme && req.Scheme != v.scheme:
		return mismatch(audit.HostMismatch, v, fmt.Sprintf("speaks %s and holds a request for %s", v.scheme, quote(req.Scheme)))
	}
	return nil
}

type localPort struct {
	to      destination.Destination
	scheme  string
	anyHost bool
}

func (p localPort) settle(req *message.Request, v *visit) *refusal {
	v.to, v.scheme = p.to, p.scheme
	switch {
	case req.Method == "CONNECT":
		return badTarget("this port leads to "+p.to.String()+" and is no proxy", "Send it plain requests, or use the proxy's port.")
	case p.anyHost:
	case !isLoopback(req.Authority):
		return &refusal{
			status: 421, reason: audit.HostMismatch, kind: denied,
			cause:  "this port takes only a loopback Host, not " + quoteHost(req.Authority),
			advice: "Call it as localhost or 127.0.0.1.",
		}
	case isFromWebPage(req):
		return &refusal{
			status: 403, reason: audit.WebPage, kind: denied,
			cause:  "a browser sent it for a page that is not on this machine",
			advice: "Call this port from a program, or from a page on localhost.",
		}
	}
	return nil
}

func isLoopback(authority string) bool {
	host, err := destination.Parse(authority, destination.HTTPPort)
	return err == nil && host.IsLoopback()
}

// isFromWebPage catches the page that asks for http://127.0.0.1 by that name, and so has a loopback Host.
func isFromWebPage(req *message.Request) bool {
	if origin, ok := req.Header.Lookup("origin"); ok {
		_, authority, _ := strings.Cut(origin, "://")
		return !isLoopback(authority)
	}
	return req.Header.Get("sec-fetch-site") == "cross-site"
}
