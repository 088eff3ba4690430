package traffic

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"syscall"

	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/mesh/report"
	"github.com/sendling/sendling/internal/mesh/socks5"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/tunnel"
)

// failure is a reason to refuse or cut a connection, with its flag in the metrics.
type failure struct {
	flag report.Flag
	err  error
}

func (f *failure) Error() string { return f.err.Error() }
func (f *failure) Unwrap() error { return f.err }

func deny(format string, args ...any) error {
	return &failure{report.Denied, fmt.Errorf(format, args...)}
}

func flagOf(err error, fallback report.Flag) report.Flag {
	if f, ok := errors.AsType[*failure](err); ok {
		return f.flag
	}
	return fallback
}

var errBadTarget = errors.New("the target is not a host name or IP address with a port")

// socksReply classes a failure to connect, as finely as any of our clients can be told.
func socksReply(err error) socks5.Reply {
	refusal, refused := errors.AsType[*tunnel.RefusedError](err)
	_, unresolved := errors.AsType[*net.DNSError](err)
	timeout, timed := errors.AsType[net.Error](err)
	switch {
	case flagOf(err, "") == report.Denied, refused && (refusal.Status == http.StatusUnauthorized || refusal.Status == http.StatusForbidden):
		return socks5.NotAllowed
	case unresolved, errors.Is(err, directory.ErrNoEndpoint), errors.Is(err, syscall.EHOSTUNREACH):
		return socks5.HostUnreachable
	case refused, errors.Is(err, syscall.ECONNREFUSED):
		return socks5.ConnectionRefused
	case errors.Is(err, directory.ErrOtherNetwork), errors.Is(err, syscall.ENETUNREACH):
		return socks5.NetworkUnreachable
	case timed && timeout.Timeout():
		return socks5.TimedOut
	}
	return socks5.GeneralFailure
}

func connectStatus(err error) int {
	switch reply := socksReply(err); {
	case errors.Is(err, errBadTarget):
		return http.StatusBadRequest
	case reply == socks5.NotAllowed:
		return http.StatusForbidden
	case reply == socks5.TimedOut:
		return http.StatusGatewayTimeout
	}
	return http.StatusServiceUnavailable
}

// refusal answers a request that opens no tunnel.
func refusal(req *message.Request, status int, body string) *message.Response {
	// A reply in gRPC's form has the status 200, which would accept the CONNECT.
	req.Header.Del("content-type")
	return message.LocalReply(req, status, body, "mesh_refused")
}
