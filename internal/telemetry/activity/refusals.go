package activity

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/egress/destination"
	"github.com/sendling/sendling/internal/message"
)

const (
	keptRefusals = 100
	// longestText bounds the memory that clients can fill.
	longestText = 512
)

// Refusal stands for the requests that were refused alike.
type Refusal struct {
	// Time is that of the latest.
	Time  time.Time `json:"time"`
	Count uint64    `json:"count"`
	Case
}

// Case is what refusals must share to be listed as one.
type Case struct {
	// Caller is a caller's name or the name in a client's certificate, or else the client's address.
	Caller      string `json:"caller"`
	Method      string `json:"method"`
	Destination string `json:"destination"`
	// Path has no query, since that may hold a secret.
	Path       string `json:"path"`
	Status     int    `json:"status"`
	GRPCStatus string `json:"grpc_status,omitempty"`
	// Reason is the audit line's, or else %RESPONSE_CODE_DETAILS%. Detail is the former in words.
	Reason string `json:"reason"`
	Detail string `json:"detail,omitempty"`
}

type refusals struct {
	mu    sync.Mutex
	total uint64
	// kept has the newest last.
	kept []Refusal
}

// Target is where a request was addressed as it came. A route's rewrite may put a secret in either part.
type Target struct{ Authority, Path string }

// Answered takes note of a local reply, if it is a refusal.
func (l *Log) Answered(req *message.Request, asked Target, resp *message.Response) {
	if l == nil || req.Info.Details == "direct_response" || resp.Status < 400 && !resp.Header.Has("grpc-status") {
		return
	}
	c := Case{
		Caller: callerOf(req.Info), Method: req.Method, Status: resp.Status, GRPCStatus: resp.Header.Get("grpc-status"),
		Destination: asked.Authority[strings.LastIndexByte(asked.Authority, '@')+1:],
	}
	// Any other target may be a whole URL, with a password.
	if strings.HasPrefix(asked.Path, "/") {
		c.Path = asked.Path[:strings.IndexAny(asked.Path+"?", "?#")]
	}
	c.Reason, c.Detail = ReasonFor(req.Info, resp)
	for _, text := range []*string{&c.Caller, &c.Method, &c.Destination, &c.Path, &c.Reason, &c.Detail} {
		*text = clip(*text)
	}
	l.refusals.add(c)
}

// clip copies text, which would otherwise keep the request's whole head in memory.
func clip(text string) string {
	if len(text) > longestText {
		return text[:longestText] + "…"
	}
	return strings.Clone(text)
}

func callerOf(info *message.Info) string {
	if name, _ := info.State.Lookup(destination.CallerKey); name != "" {
		return name
	}
	if conn := info.Conn; conn != nil && conn.TLS != nil && len(conn.TLS.PeerCertificates) > 0 {
		if leaf := conn.TLS.PeerCertificates[0]; len(leaf.URIs) > 0 {
			return leaf.URIs[0].Redacted()
		} else if len(leaf.DNSNames) > 0 {
			return leaf.DNSNames[0]
		}
	}
	// A request in an intercepted tunnel has no address of its own.
	client, _ := info.State.Lookup("sendling.client")
	if address, err := netip.ParseAddrPort(client); err == nil {
		return address.Addr().String()
	}
	if info.ClientIP.IsValid() {
		return info.ClientIP.String()
	}
	return ""
}

// ReasonFor returns the reason for a local reply, and the words for it if a gate made the reply.
func ReasonFor(info *message.Info, resp *message.Response) (reason, detail string) {
	if _, quoted, ok := strings.Cut(resp.Header.Get("proxy-status"), "; details="); ok {
		if text, err := strconv.Unquote(quoted); err == nil {
			reason, detail, _ = strings.Cut(text, ": ")
		}
	}
	return cmp.Or(reason, info.Details, info.Flags.LongString()), detail
}

// add keeps a client that retries from pushing all other refusals out.
func (r *refusals) add(c Case) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.total++
	latest := Refusal{Time: time.Now().UTC(), Count: 1, Case: c}
	if i := slices.IndexFunc(r.kept, func(old Refusal) bool { return old.Case == c }); i >= 0 {
		latest.Count += r.kept[i].Count
		r.kept = slices.Delete(r.kept, i, i+1)
	} else if len(r.kept) == keptRefusals {
		r.kept = slices.Delete(r.kept, 0, 1)
	}
	r.kept = append(r.kept, latest)
}

// Refusals returns the recent ones, newest first, and how many there have been in all.
func (l *Log) Refusals() (recent []Refusal, total uint64) {
	r := &l.refusals
	r.mu.Lock()
	defer r.mu.Unlock()
	recent = slices.Clone(r.kept)
	slices.Reverse(recent)
	return recent, r.total
}
