package tracing

import (
	"cmp"
	"strconv"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	grpccodes "google.golang.org/grpc/codes"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// maxText bounds a name or a tag, and so the memory of a full queue.
const maxText = 2048

// requestTags read the request as an access log does, so that the same secrets are redacted.
type requestTags struct {
	origin, path, peer           *format.Template
	operation, answeredOperation *format.Template
	always, grpc                 []headerTag
}

type headerTag struct {
	key, fallback string
	value         *format.Template
}

func compileRequestTags(s compile.Scope) requestTags {
	header := func(key, name, fallback string) headerTag {
		return headerTag{key, fallback, compileTemplate(s, "%REQ("+name+")%")}
	}
	return requestTags{
		origin:            compileTemplate(s, "%REQ(:scheme)%://%REQ(:authority)%"),
		path:              compileTemplate(s, "%PATH%"),
		peer:              compileTemplate(s, "%DOWNSTREAM_DIRECT_REMOTE_ADDRESS_WITHOUT_PORT%"),
		operation:         compileTemplate(s, "%REQ("+operationHeader+")%"),
		answeredOperation: compileTemplate(s, "%RESP("+operationHeader+")%"),
		always: []headerTag{
			header("guid:x-request-id", requestIDHeader, ""), header("guid:x-client-trace-id", "x-client-trace-id", ""),
			header("http.method", ":method", ""), header("user_agent", "user-agent", "-"),
			header("downstream_cluster", "x-envoy-downstream-service-cluster", "-"),
		},
		grpc: []headerTag{
			header("grpc.path", ":path", ""), header("grpc.authority", ":authority", ""),
			header("grpc.content_type", "content-type", ""), header("grpc.timeout", "grpc-timeout", ""),
		},
	}
}

func (c *Config) describeRequest(span trace.Span, in format.Input) {
	tags, node := &c.requestTags, c.tracers.Node
	if in.Request.Path != "" {
		setTags(span, "http.url", tags.origin.Text(in)+cut(tags.path.Text(in), c.maxPath))
	}
	setTags(span,
		"node_id", node.GetId(), "zone", node.GetLocality().GetZone(),
		"http.protocol", in.Info.Protocol.String(), "peer.address", tags.peer.Text(in),
		"request_size", strconv.FormatInt(in.Info.BytesReceived.Load(), 10),
		"response_size", strconv.FormatInt(in.Info.BytesSent.Load(), 10))
	add := func(list []headerTag) {
		for _, tag := range list {
			setTags(span, tag.key, cmp.Or(tag.value.Text(in), tag.fallback))
		}
	}
	add(tags.always)
	if in.Request.IsGRPC() {
		add(tags.grpc)
	}
}

// describeOutcome takes a nil resp for a request that got no answer.
func describeOutcome(span trace.Span, kind trace.SpanKind, info *message.Info, resp *message.Response) {
	var status int
	if resp != nil {
		status = resp.Status
		describeGRPCStatus(span, &resp.Header)
	}
	setTags(span,
		"component", "proxy", "upstream_cluster", info.Upstream.Cluster, "upstream_cluster.name", info.Upstream.Cluster,
		"http.status_code", strconv.Itoa(status), "response_flags", cmp.Or(info.Flags.String(), "-"))
	if status == 0 || status >= 500 {
		markFailed(span)
	} else if status >= 400 && kind == trace.SpanKindClient {
		span.SetStatus(codes.Error, "")
	}
}

// describeGRPCStatus leaves grpc-message out, since an upstream may repeat a credential in it.
func describeGRPCStatus(span trace.Span, fields *message.Header) {
	if fields == nil {
		return
	}
	status, err := strconv.ParseUint(fields.Get("grpc-status"), 10, 32)
	if err != nil {
		return
	}
	setTags(span, "grpc.status_code", strconv.FormatUint(status, 10))
	switch grpccodes.Code(status) {
	case grpccodes.Unknown, grpccodes.DeadlineExceeded, grpccodes.Unimplemented, grpccodes.ResourceExhausted,
		grpccodes.Internal, grpccodes.Unavailable, grpccodes.DataLoss:
		markFailed(span)
	}
}

func markFailed(span trace.Span) {
	setTags(span, "error", "true")
	span.SetStatus(codes.Error, "")
}

// addCustomTags sets the route's tags last, so that they stand.
func (c *Config) addCustomTags(span trace.Span, route Route, in format.Input) {
	for _, tags := range [...]format.Tags{c.tags, route.tags} {
		for key, value := range tags.All(in) {
			setTags(span, key, value)
		}
	}
}

// setTags takes keys and values in turn, and leaves out what is empty.
func setTags(span trace.Span, pairs ...string) {
	tags := make([]attribute.KeyValue, 0, len(pairs)/2)
	for i := 0; i < len(pairs); i += 2 {
		if pairs[i+1] != "" {
			tags = append(tags, attribute.String(pairs[i], cut(pairs[i+1], maxText)))
		}
	}
	span.SetAttributes(tags...)
}

// cut returns at most limit bytes of valid UTF-8. They are copied, or a queued span would
// keep the whole head of its request alive.
func cut(text string, limit int) string {
	return strings.Clone(strings.ToValidUTF8(text[:min(len(text), limit)], ""))
}
