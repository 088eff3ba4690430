package format

import (
	"os"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// call is one use of a command: %NAME(argument)%.
type call struct {
	scope          compile.Scope
	opts           Options
	name, argument string
}

func (c call) fail(cause, fix string) {
	c.scope.Failf(fix, "format command %%%s%% %s", c.name, cause)
}

// compile returns nil if the call is refused.
func (c call) compile() reader {
	if build := commandWithArgument(c.name); build != nil {
		return build(c)
	}
	for _, find := range []func(string) reader{exchangeCommand, connectionCommand, upstreamCommand, addressCommand, tlsCommand} {
		read := find(c.name)
		if read == nil {
			continue
		}
		if c.argument != "" {
			c.fail("takes no argument", "remove the parentheses")
		}
		return read
	}
	if isUnrecorded(c.name) {
		return c.unrecorded("")
	}
	if strings.ContainsAny(c.name, "0123456789") && !strings.Contains(c.name, "_") {
		// This is no command's name, but it may be a piece of a percent-encoded key.
		c.scope.Fail("the text between two percent signs is no format command", percentFix)
	} else {
		c.fail("is unknown or not supported", "remove it, or "+percentFix)
	}
	return nil
}

func commandWithArgument(name string) func(call) reader {
	switch name {
	case "REQ", "REQUEST_HEADER", "STREAM_INFO_REQ":
		return headerCommand(requestHeader)
	case "RESP", "RESPONSE_HEADER":
		return headerCommand(responseHeader)
	case "TRAILER", "RESPONSE_TRAILER":
		return headerCommand(responseTrailer)
	case "REQ_WITHOUT_QUERY":
		return headerCommand(func(in Input, name string) value { return withoutQuery(requestHeader(in, name)) })
	case "PATH":
		return compilePath
	case "QUERY_PARAM":
		return compileQueryParameter
	case "GRPC_STATUS":
		return compileGRPCStatus
	case "RESPONSE_CODE_DETAILS":
		return compileDetails
	case "DYNAMIC_METADATA":
		return compileDynamicMetadata
	case "CLUSTER_METADATA":
		return metadataCommand(clusterMetadata)
	case "UPSTREAM_METADATA":
		return metadataCommand(hostMetadata)
	case "FILTER_STATE":
		return compileFilterState
	case "METADATA":
		return compileMetadata
	case "CEL", "TYPED_CEL":
		return compileCEL
	case "COMMON_DURATION":
		return compileCommonDuration
	case "REQUEST_DURATION":
		return compileRequestDuration
	case "ENVIRONMENT":
		return compileEnvironment
	case "START_TIME":
		return timeCommand(time.UTC, func(in Input) time.Time { return in.Info.Start })
	case "START_TIME_LOCAL":
		return timeCommand(time.Local, func(in Input) time.Time { return in.Info.Start })
	case "EMIT_TIME":
		return timeCommand(time.UTC, Input.end)
	case "EMIT_TIME_LOCAL":
		return timeCommand(time.Local, Input.end)
	case "DOWNSTREAM_PEER_CERT_V_START", "DOWNSTREAM_PEER_CERT_V_END", "UPSTREAM_PEER_CERT_V_START", "UPSTREAM_PEER_CERT_V_END":
		return compileValidity
	}
	return nil
}

func exchangeCommand(name string) reader {
	switch name {
	case "PROTOCOL":
		return func(in Input) value { return nonEmpty(in.Info.Protocol.String()) }
	case "RESPONSE_CODE":
		return func(in Input) value { return number(int64(in.Status())) }
	case "RESPONSE_FLAGS":
		return func(in Input) value { return nonEmpty(in.Info.Flags.String()) }
	case "RESPONSE_FLAGS_LONG":
		return func(in Input) value { return nonEmpty(in.Info.Flags.LongString()) }
	case "GRPC_STATUS_NUMBER":
		return grpcStatusNumber
	case "BYTES_RECEIVED":
		return func(in Input) value { return number(in.Info.BytesReceived.Load()) }
	case "BYTES_SENT":
		return func(in Input) value { return number(in.Info.BytesSent.Load()) }
	case "DURATION":
		return func(in Input) value { return number(in.Duration().Milliseconds()) }
	case "RESPONSE_DURATION":
		return func(in Input) value { return millisecondsBetween(in.Info.Start, in.Info.Upstream.Answered) }
	case "RESPONSE_TX_DURATION":
		return func(in Input) value { return millisecondsBetween(in.Info.Upstream.Answered, in.End) }
	case "ROUTE_NAME":
		return ofRoute(message.Route.Name)
	case "VIRTUAL_HOST_NAME":
		return ofRoute(message.Route.VirtualHostName)
	case "STREAM_ID":
		return func(in Input) value { return requestHeader(in, "x-request-id") }
	case "UNIQUE_ID":
		return func(Input) value { return text(uuid.NewString()) }
	case "TRACE_ID":
		return func(in Input) value { traceID, _ := in.TraceIDs(); return nonEmpty(traceID) }
	case "SPAN_ID":
		return func(in Input) value { _, spanID := in.TraceIDs(); return nonEmpty(spanID) }
	case "REQUEST_HEADERS_BYTES":
		return func(in Input) value { return number(int64(in.requestHeaderBytes())) }
	case "RESPONSE_HEADERS_BYTES":
		return func(in Input) value { return number(int64(in.responseHeaderBytes())) }
	case "RESPONSE_TRAILERS_BYTES":
		return func(in Input) value { return number(int64(headerBytes(in.Trailer))) }
	case "LOCAL_REPLY_BODY":
		return localReplyBody
	case "VIRTUAL_CLUSTER_NAME":
		return func(in Input) value { return nonEmpty(in.Info.VirtualCluster) }
	case "ACCESS_LOG_TYPE":
		return func(in Input) value { return text(in.Occasion().String()) }
	case "HOSTNAME":
		hostname, _ := os.Hostname() // It is missing if the system will not tell.
		return constant(nonEmpty(hostname))
	}
	return nil
}

func localReplyBody(in Input) value {
	if in.BodyMayQuote {
		return text(in.LocalReplyBody)
	}
	return value{kind: bodyKind, text: in.LocalReplyBody}
}

func connectionCommand(name string) reader {
	switch name {
	case "CONNECTION_ID":
		return ofConn(func(conn *message.Conn) value { return number(int64(conn.ID)) })
	case "CONNECTION_TERMINATION_DETAILS":
		return terminationDetails
	case "FILTER_CHAIN_NAME":
		return ofConn(func(conn *message.Conn) value { return nonEmpty(conn.ChainName) })
	case "TLS_JA3_FINGERPRINT":
		return ofConn(func(conn *message.Conn) value { return nonEmpty(conn.JA3) })
	case "TLS_JA4_FINGERPRINT":
		return ofConn(func(conn *message.Conn) value { return nonEmpty(conn.JA4) })
	}
	return nil
}

// TraceIDs returns the request's trace and span in hexadecimal. Either may be empty.
func (in Input) TraceIDs() (traceID, spanID string) {
	if in.Info.Trace == nil {
		return "", ""
	}
	if span, ok := in.Info.Trace.(interface{ SpanID() string }); ok {
		spanID = span.SpanID()
	}
	return in.Info.Trace.TraceID(), spanID
}

func upstreamCommand(name string) reader {
	switch name {
	case "UPSTREAM_CLUSTER", "UPSTREAM_CLUSTER_RAW":
		return func(in Input) value { return nonEmpty(in.Info.Upstream.Cluster) }
	case "UPSTREAM_PROTOCOL":
		return func(in Input) value { return nonEmpty(in.Info.Upstream.Protocol.String()) }
	case "UPSTREAM_REQUEST_ATTEMPT_COUNT":
		return func(in Input) value { return number(int64(in.Info.Upstream.Attempts)) }
	case "UPSTREAM_TRANSPORT_FAILURE_REASON":
		return func(in Input) value { return oneWord(in.Info.Upstream.TransportFailure) }
	}
	return nil
}

// Status returns the response's status, or 0 if there was no response.
func (in Input) Status() int {
	if in.Response == nil {
		return 0
	}
	return in.Response.Status
}

// Duration returns how long the exchange took, or has taken so far.
func (in Input) Duration() time.Duration { return in.end().Sub(in.Info.Start) }

func (in Input) isTCP() bool { return in.Request == nil && in.Response == nil && in.Info.Protocol == 0 }

func millisecondsBetween(from, to time.Time) value {
	if from.IsZero() || to.IsZero() {
		return value{}
	}
	return number(to.Sub(from).Milliseconds())
}

// oneWord keeps a phrase in one column of a space-separated log.
func oneWord(phrase string) value { return nonEmpty(strings.ReplaceAll(phrase, " ", "_")) }

func ofRoute(name func(message.Route) string) reader {
	return func(in Input) value {
		if in.Info.Route == nil {
			return value{}
		}
		return nonEmpty(name(in.Info.Route))
	}
}

func ofConn(read func(*message.Conn) value) reader {
	return func(in Input) value {
		if in.Info.Conn == nil {
			return value{}
		}
		return read(in.Info.Conn)
	}
}

func terminationDetails(in Input) value {
	if !in.isTCP() {
		return value{}
	}
	return nonEmpty(in.Info.Details)
}

func compileDetails(c call) reader {
	render := oneWord
	switch c.argument {
	case "":
	case "ALLOW_WHITESPACES":
		render = nonEmpty
	default:
		c.fail("has an unknown argument", "write ALLOW_WHITESPACES or nothing")
	}
	return func(in Input) value {
		if in.isTCP() {
			return value{}
		}
		return render(in.Info.Details)
	}
}

func compileEnvironment(c call) reader {
	if c.argument == "" {
		c.fail("names no variable", "write %ENVIRONMENT(NAME)%")
		return nil
	}
	if c.opts.forClient {
		c.fail("may hold a secret, which a client must not see", "write the value itself")
		return nil
	}
	setting, ok := c.scope.LookupEnv(c.argument)
	if !ok {
		c.scope.Warn("environment variable " + c.argument + " is not set, so it counts as a missing value")
		return constant(value{})
	}
	return constant(value{kind: textKind, secrecy: environmental, text: setting})
}
