package tcpproxy

import (
	"cmp"
	"errors"
	"log/slog"
	"strconv"
	"strings"
	"time"

	tcpproxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/tcp_proxy/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/relay"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// resetPollInterval is how soon a client's reset is noticed while its tunnel is unanswered.
const resetPollInterval = 500 * time.Millisecond

// tunneling is how a connection becomes a request.
type tunneling struct {
	log          *slog.Logger
	method, path string
	hostname     *format.Template
	headers      headeredit.Edits
	// propagates shows the answer's headers to earlier filters.
	propagates bool
}

// compileTunneling returns nil if cfg is nil.
func compileTunneling(s compile.Scope, cfg *tcpproxyv3.TcpProxy_TunnelingConfig) *tunneling {
	if cfg == nil {
		return nil
	}
	t := &tunneling{log: s.Log(), method: "CONNECT", hostname: format.Compile(s.Field("hostname"), cfg.GetHostname())}
	t.propagates = cfg.GetPropagateResponseHeaders()
	if _, constant := t.hostname.Constant(); constant && !strings.Contains(cfg.GetHostname(), "%") && !isAuthority(cfg.GetHostname()) {
		s.Field("hostname").Failf("write host:port", "%q is not a host", cfg.GetHostname())
	}
	if cfg.GetUsePost() {
		t.method, t.path = "POST", cmp.Or(cfg.GetPostPath(), "/")
		if t.path[0] != '/' || strings.ContainsFunc(t.path, func(r rune) bool { return r <= ' ' || r > '~' || r == '#' }) {
			s.Field("post_path").Fail("this is not a path", `start it with "/", and percent-encode spaces and the like`)
		}
	} else if cfg.GetPostPath() != "" {
		s.Field("post_path").Fail("a CONNECT has no path", "set use_post, or remove post_path")
	}
	t.headers.Add(s.Field("headers_to_add"), cfg.GetHeadersToAdd(), headeredit.Advice{
		Reserved: "set hostname or post_path instead",
		Framing:  "remove it",
	})
	return t
}

func isAuthority(text string) bool {
	return text != "" && text[0] != ':' && httpguts.ValidHostHeader(text)
}

func (f *filter) relayInTunnel(life *message.Lifetime, info *message.Info) {
	authority := f.tunneling.hostname.Evaluate(format.Input{Info: info})
	if authority.Incomplete || !isAuthority(authority.Text) {
		f.stats.noRoute.Inc()
		info.Flags |= message.NoRouteFound
		info.Details = "invalid_tunnel_hostname"
		f.tunneling.log.Debug("tunneling_config.hostname gives no host for this connection", "peer", info.Conn.RemoteAddr())
		return
	}
	var tunnel *relay.Tunnel
	open := func(cluster extension.Cluster, sel extension.Selection) (err error) {
		tunnel, err = f.tunneling.open(life, cluster, sel, authority.Text, info)
		return err
	}
	stopWatching := watchForReset(life, info.Conn)
	opened := f.connect(life, info, open)
	stopWatching()
	if opened {
		defer tunnel.Close()
		var answer message.Header
		if f.tunneling.propagates {
			answer = tunnel.Answer()
		}
		announceUpstream(info, answer)
		defer f.logWhileRelaying(info)()
		life.Touch()
		tunnel.Relay(info.Conn.Conn, f.meters(info))
	}
}

// open makes a new request each time, so that no attempt sees what upstream filters added to another.
func (t *tunneling) open(life *message.Lifetime, cluster extension.Cluster, sel extension.Selection, authority string, info *message.Info) (*relay.Tunnel, error) {
	info.Details = ""
	req := &message.Request{Method: t.method, Authority: authority, Path: t.path, Info: info}
	t.headers.Apply(&req.Header, format.Input{Info: info})
	send := func(req *message.Request) (*message.Response, error) {
		return cluster.Send(req, extension.SendOptions{Selection: sel})
	}
	tunnel, err := relay.Open(life, message.HandlerFunc(send), req)
	if refusal, ok := errors.AsType[*relay.Refusal](err); ok {
		info.Upstream.TransportFailure = "tunnel_response:" + strconv.Itoa(refusal.Status)
		err = &message.UpstreamError{Reason: message.ConnectFailure, Transport: info.Upstream.TransportFailure, Err: refusal}
	}
	return tunnel, err
}

// watchForReset cancels life if the client aborts while nothing reads from it. Unlike a
// dial, the wait for a tunnel's answer has no limit but the idle timeout.
func watchForReset(life *message.Lifetime, conn *message.Conn) (stop func()) {
	return every(resetPollInterval, func() {
		if socket.PendingError(conn.Conn) != nil {
			life.Cancel(message.ErrClientClosed)
		}
	})
}
