package message

import (
	"context"
	"strings"
	"time"
)

// UnknownLength is the ContentLength of a message that declared none.
const UnknownLength = -1

// Protocol is the HTTP version that carried a message.
type Protocol uint8

// The zero Protocol is that of a request that the proxy made itself.
const (
	HTTP10 Protocol = iota + 1
	HTTP11
	HTTP2
	HTTP3
)

func (p Protocol) String() string {
	return [...]string{"", "HTTP/1.0", "HTTP/1.1", "HTTP/2", "HTTP/3"}[p]
}

// Request is an HTTP request. Its codec may reuse it once the exchange is over.
//
// Codecs derive framing from ContentLength, Body and Upgrade alone. Header may hold
// content-length, connection and their like for matchers and logs to see, but no codec
// writes those from there, so no header edit can change how a message is framed.
type Request struct {
	Method string
	// Scheme is empty when HTTP/1 did not state one.
	Scheme    string
	Authority string
	// Path includes the query. It is empty for CONNECT.
	Path string
	// AddSecrets, if not nil, returns a path with the credentials that go in its query. It is
	// applied as the request is sent, so Path holds no secret for a log or a redirect to show.
	AddSecrets func(path string) string
	// Upgrade is the protocol to switch to, such as "websocket". Upgrades take their
	// HTTP/1.1 form everywhere: a GET that is accepted with 101. The HTTP/2 codec
	// translates to and from extended CONNECT.
	Upgrade       string
	Header        Header
	ContentLength int64
	// Body of a tunnel is what the client sends through it once it is accepted.
	Body Body

	// Interim, if not nil, passes a 1xx reply other than 101 to the client. It is
	// called only from within RoundTrip, and keeps nothing of its arguments.
	Interim func(status int, header *Header)
	// Endpoint is where an upstream filter chain ends. The cluster sets it.
	Endpoint Handler
	// Info is never nil. Every attempt at a request shares it.
	Info *Info

	Lifetime
}

// NewRequest returns a request of the proxy's own, which is cancelled when ctx ends.
// The caller must see that ctx does end.
func NewRequest(ctx context.Context, method, authority, path string) *Request {
	req := &Request{
		Method:        method,
		Authority:     authority,
		Path:          path,
		ContentLength: UnknownLength,
		Info:          &Info{Start: time.Now()},
	}
	context.AfterFunc(ctx, func() { req.Cancel(context.Cause(ctx)) })
	return req
}

// Reset ends the exchange and readies r for the next. A server codec calls it before
// first use too. It must not be called while anything may still read r's body.
func (r *Request) Reset() {
	r.renew()
	r.Method, r.Scheme, r.Authority, r.Path, r.Upgrade = "", "", "", "", ""
	r.Header.Reset()
	r.ContentLength = UnknownLength
	r.Body, r.Interim, r.Endpoint, r.AddSecrets = nil, nil, nil, nil
	if r.Info == nil {
		r.Info = new(Info)
	} else {
		*r.Info = Info{}
	}
}

// Fork returns a copy of r for one attempt, with its own header and deadlines.
// Cancelling r cancels the copy, but not the reverse.
func (r *Request) Fork() *Request {
	fork := &Request{
		Method:        r.Method,
		Scheme:        r.Scheme,
		Authority:     r.Authority,
		Path:          r.Path,
		AddSecrets:    r.AddSecrets,
		Upgrade:       r.Upgrade,
		Header:        r.Header.Clone(),
		ContentLength: r.ContentLength,
		Body:          r.Body,
		Interim:       r.Interim,
		Info:          r.Info,
	}
	if err := r.Watch(&fork.Lifetime); err != nil {
		fork.Cancel(err)
	}
	return fork
}

// Reroute matches r again after a filter changed it. Credentials were injected for the
// old route, so they do not follow the request to a new one.
func (r *Request) Reroute() {
	if r.Info.Routes == nil {
		return
	}
	if route := r.Info.Routes.Match(r); route != r.Info.Route {
		r.Info.Route = route
		r.Header.DropCredentials()
		r.AddSecrets = nil
	}
}

// SentPath returns the path as it goes to the upstream, which may hold a secret.
func (r *Request) SentPath() string {
	if r.AddSecrets == nil {
		return r.Path
	}
	return r.AddSecrets(r.Path)
}

// IsTunnel reports whether r asks for an upgrade or is a CONNECT.
func (r *Request) IsTunnel() bool { return r.Upgrade != "" || r.Method == "CONNECT" }

// AcceptsTunnel reports whether a response with this status opens the tunnel that r asks for.
func (r *Request) AcceptsTunnel(status int) bool {
	if r.Upgrade != "" {
		return status == 101
	}
	return r.Method == "CONNECT" && status/100 == 2
}

// IsGRPC reports whether r is a gRPC call. gRPC-Web is not.
func (r *Request) IsGRPC() bool {
	rest, ok := strings.CutPrefix(r.Header.Get("content-type"), "application/grpc")
	return ok && (rest == "" || rest[0] == '+')
}

// SplitPath returns the path and the query, without the "?" between them.
func (r *Request) SplitPath() (path, query string) {
	path, query, _ = strings.Cut(r.Path, "?")
	return path, query
}

// Lookup returns a header as configuration names it: pseudo-headers and host are
// included, and repeated values are joined by commas.
func (r *Request) Lookup(name string) (string, bool) {
	switch name {
	case ":method":
		return r.Method, r.Method != ""
	case ":scheme":
		return r.Scheme, r.Scheme != ""
	case ":authority", "host":
		return r.Authority, r.Authority != ""
	case ":path":
		return r.Path, r.Path != ""
	}
	return r.Header.Joined(name)
}
