package extauthz

import (
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_authz/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/mutation"
	"github.com/sendling/sendling/internal/route"
)

const (
	httpNamespace     = "envoy.filters.http.ext_authz"
	durationKey       = "ext_authz_duration"
	partialBodyHeader = "x-envoy-auth-partial-body"
	failedOpenHeader  = "x-envoy-auth-failure-mode-allowed"
)

// server is an authorization server of either protocol.
type server interface {
	check(*question) *decision
}

// question is one request, and what its server may see of it.
type question struct {
	*disclosure
	req        *message.Request
	extensions map[string]string
	// body is nil unless the request has one, and it is to be sent.
	body *excerpt
}

// excerpt is a body, or its start.
type excerpt struct {
	data             []byte
	partial, asBytes bool
}

// RoundTrip passes req on only if the server allows it, or the configuration says to without that.
func (f *httpFilter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	settings, disabled := f.settingsFor(req)
	if disabled {
		return next.RoundTrip(req)
	}
	if !f.isEnabled(req.Info) {
		f.disabled.Inc()
		if f.deniesIfDisabled == nil || !f.deniesIfDisabled() {
			return next.RoundTrip(req)
		}
		if f.shadow {
			f.record(req.Info, &decision{verdict: denied}, f.statusOnError)
			return next.RoundTrip(req)
		}
		return refuse(req, f.statusOnError, "", "ext_authz_error"), nil
	}

	body, err := readBody(req, settings.buffer)
	if err != nil {
		return bodyedit.ReplyToRequestFailure(req, err)
	}
	start := time.Now()
	d := settings.server.check(&question{disclosure: &f.disclosure, req: req, extensions: settings.extensions, body: body})
	if err := req.Err(); err != nil {
		return nil, err
	}
	f.takeMetadata(req.Info, d, time.Since(start))

	cluster := f.clusterOf(req)
	switch d.verdict {
	case allowed:
		return f.allow(req, next, d, cluster)
	case denied:
		return f.deny(req, next, d, cluster)
	}
	return f.fail(req, next, d, cluster)
}

func (f *httpFilter) isEnabled(info *message.Info) bool {
	return (f.enabled == nil || f.enabled.Load().Includes(rand.Uint64())) && (f.enabledBy == nil || f.enabledBy(info.Metadata))
}

// readBody leaves req with a body that is whole again.
func readBody(req *message.Request, buffer *httpv3.BufferSettings) (*excerpt, error) {
	if buffer == nil || req.Body == nil || req.IsTunnel() {
		return nil, nil
	}
	limit, partial := int(buffer.GetMaxRequestBytes()), buffer.GetAllowPartialMessage()
	enough := limit
	if partial {
		enough-- // A client that has filled the excerpt may be waiting for an answer.
	} else if req.ContentLength > int64(limit) {
		return nil, message.ErrBodyTooLarge
	}
	data, ended, err := bodyedit.Gather(req.Body, enough)
	if err != nil {
		return nil, err
	} else if len(data) > limit && !partial {
		return nil, message.ErrBodyTooLarge
	}
	req.Body = bodyedit.Resume(data, ended, req.Body)
	whole := len(data) <= limit && (ended || int64(len(data)) == req.ContentLength)
	return &excerpt{data: data[:min(len(data), limit)], partial: !whole, asBytes: buffer.GetPackAsBytes()}, nil
}

func (f *httpFilter) takeMetadata(info *message.Info, d *decision, took time.Duration) {
	if len(d.metadata) == 0 {
		return
	}
	if !f.takesMetadata {
		f.ignoredMetadata.Inc()
		return
	}
	for key, value := range d.metadata {
		info.SetMetadata(httpNamespace, key, value)
	}
	if d.verdict == allowed {
		info.SetMetadata(httpNamespace, durationKey, structpb.NewNumberValue(float64(took.Milliseconds())))
	}
}

// clusterOf returns nil unless req's route leads to a cluster.
func (f *httpFilter) clusterOf(req *message.Request) extension.Cluster {
	if entry, ok := req.Info.Route.(*route.Entry); ok {
		if cluster, ok := f.clusters.Get(entry.ClusterName(req)); ok {
			return cluster
		}
	}
	return nil
}

func (e event) count(cluster extension.Cluster) {
	e.counter.Inc()
	if cluster != nil {
		cluster.Count(e.inCluster)
	}
}

func (f *httpFilter) allow(req *message.Request, next message.Handler, d *decision, cluster extension.Cluster) (*message.Response, error) {
	if err := f.change(req, d); err != nil {
		return f.reject(req, err, cluster), nil
	}
	f.ok.count(cluster)
	if f.shadow {
		f.record(req.Info, d, 200)
	}
	if f.affectsRoute(d) {
		req.Reroute()
	}
	resp, err := next.RoundTrip(req)
	if err == nil {
		changeResponse(resp, d.responseChanges)
	}
	return resp, err
}

// change applies what the server asked for to req, and checks what is left for the response.
func (f *httpFilter) change(req *message.Request, d *decision) error {
	err := errors.Join(mutation.CheckSize(d.requestChanges), f.checkResponseChanges(d.responseChanges))
	if err == nil {
		_, err = f.rules.Apply(mutation.OfRequest(req), d.requestChanges)
	}
	if err == nil {
		req.Path, err = changeQuery(req.Path, d, f.validatesQuery)
	}
	return err
}

func (f *httpFilter) checkResponseChanges(changes []mutation.Change) error {
	if f.limitsResponse {
		if err := mutation.CheckSize(changes); err != nil {
			return err
		}
	}
	return mutation.CheckSyntax(changes)
}

// changeResponse takes changes that have been checked. The status is not among what they can change.
func changeResponse(resp *message.Response, changes []mutation.Change) {
	rules := mutation.Unrestricted()
	_, _ = rules.Apply(mutation.Head{Header: &resp.Header}, changes)
}

func (f *httpFilter) affectsRoute(d *decision) bool {
	return f.reroutes && (len(d.setQuery)+len(d.removeQuery) > 0 || slices.ContainsFunc(d.requestChanges, func(c mutation.Change) bool {
		return f.rerouteHeaders == nil || slices.Contains(f.rerouteHeaders, routingName(c.Name))
	}))
}

func routingName(name string) string {
	if name = matcher.LowerASCII(name); name == "host" {
		return ":authority"
	}
	return name
}

func (f *httpFilter) deny(req *message.Request, next message.Handler, d *decision, cluster extension.Cluster) (*message.Response, error) {
	f.denied.count(cluster)
	status := d.statusOr(403)
	if f.shadow {
		f.record(req.Info, d, status)
		return next.RoundTrip(req)
	}
	if cluster != nil && f.chargesCluster {
		cluster.CountFailure(status)
	}
	return f.reply(req, d, status, "ext_authz_denied", cluster), nil
}

func (f *httpFilter) fail(req *message.Request, next message.Handler, d *decision, cluster extension.Cluster) (*message.Response, error) {
	f.failed.count(cluster)
	f.log.Debug("a check failed", "error", d.cause)
	status := d.statusOr(f.statusOnError)
	switch {
	case f.shadow:
		f.record(req.Info, d, status)
	case f.failOpen:
		f.failedOpen.count(cluster)
		if f.marksFailure {
			req.Header.Set(failedOpenHeader, "true")
		}
	default:
		return f.reply(req, d, status, "ext_authz_error", cluster), nil
	}
	return next.RoundTrip(req)
}

func (f *httpFilter) record(info *message.Info, d *decision, status int) {
	info.State = info.State.With(message.StateEntry{Key: f.name + ".shadow", Value: d.shadow(status)})
}

// reply answers req in the server's words.
func (f *httpFilter) reply(req *message.Request, d *decision, status int, details string, cluster extension.Cluster) *message.Response {
	if err := f.checkResponseChanges(d.headers); err != nil {
		return f.reject(req, err, cluster)
	}
	body := d.body
	if status == 204 || status == 304 {
		body = ""
	} else if f.maxDeniedBody > 0 {
		body = body[:min(len(body), f.maxDeniedBody)]
	}
	resp := refuse(req, status, body, details)
	changes := make([]mutation.Change, 0, len(d.headers))
	for _, change := range d.headers {
		name := matcher.LowerASCII(change.Name)
		if req.IsGRPC() && name == "content-type" {
			continue
		}
		// The server's lines take the place of ours, but not of each other.
		resp.Header.Del(name)
		change.Action = mutation.Add
		changes = append(changes, change)
	}
	changeResponse(resp, changes)
	return resp
}

// reject answers a request whose server asked for what cannot be done.
func (f *httpFilter) reject(req *message.Request, why error, cluster extension.Cluster) *message.Response {
	f.invalid.count(cluster)
	f.log.Debug("an answer is invalid", "error", why)
	return refuse(req, 500, "", "ext_authz_invalid")
}

func refuse(req *message.Request, status int, body, details string) *message.Response {
	req.Info.Flags |= message.UnauthorizedExternalService
	return message.LocalReply(req, status, body, details)
}
