package format

import (
	"crypto/tls"
	"crypto/x509"
	"maps"
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/accesslog/v3"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/protopart"
	"github.com/sendling/sendling/internal/tlstext"
)

// ExtraFields is what an entry holds besides the usual.
type ExtraFields struct {
	// These are names in lower case.
	RequestHeaders, ResponseHeaders, ResponseTrailers []string
	// StateKeys name filter state.
	StateKeys []string
	Tags      Tags
}

// TCPEntry returns the entry of a gRPC access log for a connection.
func (in Input) TCPEntry(extra ExtraFields) *datav3.TCPAccessLogEntry {
	return &datav3.TCPAccessLogEntry{
		CommonProperties: in.commonProperties(extra),
		ConnectionProperties: &datav3.ConnectionProperties{
			ReceivedBytes: uint64(in.Info.BytesReceived.Load()),
			SentBytes:     uint64(in.Info.BytesSent.Load()),
		},
	}
}

// HTTPEntry returns the entry of a gRPC access log for an exchange, redacted as a line of text is.
func (in Input) HTTPEntry(extra ExtraFields) *datav3.HTTPAccessLogEntry {
	entry := &datav3.HTTPAccessLogEntry{
		CommonProperties: in.commonProperties(extra),
		ProtocolVersion:  httpVersion(in.Info.Protocol),
		Request:          in.requestProperties(extra.RequestHeaders),
		Response: &datav3.HTTPResponseProperties{
			ResponseHeadersBytes: in.responseHeaderBytes(),
			ResponseBodyBytes:    uint64(in.Info.BytesSent.Load()),
			ResponseCodeDetails:  protopart.Text(in.Info.Details),
			ResponseHeaders:      in.namedFields(responseHeader, extra.ResponseHeaders),
			ResponseTrailers:     in.namedFields(responseTrailer, extra.ResponseTrailers),
		},
	}
	if in.Response != nil {
		entry.Response.ResponseCode = wrapperspb.UInt32(uint32(in.Response.Status))
	}
	return entry
}

func (in Input) requestProperties(extra []string) *datav3.HTTPRequestProperties {
	header := func(name string) string { return in.entryText(requestHeader(in, name)) }
	return &datav3.HTTPRequestProperties{
		RequestHeadersBytes: in.requestHeaderBytes(),
		RequestMethod:       corev3.RequestMethod(corev3.RequestMethod_value[header(":method")]),
		Scheme:              header(":scheme"),
		Authority:           header(":authority"),
		Path:                header(":path"),
		UserAgent:           header("user-agent"),
		Referer:             header("referer"),
		ForwardedFor:        header("x-forwarded-for"),
		RequestId:           header("x-request-id"),
		OriginalPath:        header(originalPath),
		RequestBodyBytes:    uint64(in.Info.BytesReceived.Load()),
		RequestHeaders:      in.namedFields(requestHeader, extra),
	}
}

func (in Input) requestHeaderBytes() (size uint64) {
	if in.Request == nil {
		return 0
	}
	for _, name := range [...]string{":method", ":scheme", ":authority", ":path"} {
		if value, found := in.Request.Lookup(name); found {
			size += uint64(len(name) + len(value))
		}
	}
	return size + headerBytes(&in.Request.Header)
}

func (in Input) responseHeaderBytes() uint64 {
	if in.Response == nil {
		return 0
	}
	return uint64(len(":status")+len("200")) + headerBytes(&in.Response.Header)
}

func headerBytes(header *message.Header) (size uint64) {
	if header == nil {
		return 0
	}
	for _, field := range header.Fields() {
		size += uint64(len(field.Name) + len(field.Value))
	}
	return size
}

func (in Input) namedFields(lookup func(Input, string) value, names []string) map[string]string {
	if len(names) == 0 {
		return nil
	}
	fields := make(map[string]string, len(names))
	for _, name := range names {
		if v := lookup(in, name); v.kind != missingKind {
			fields[name] = in.entryText(v)
		}
	}
	return fields
}

func (in Input) entryText(v value) string { return protopart.Text(in.redact(v).text) }

func httpVersion(protocol message.Protocol) datav3.HTTPAccessLogEntry_HTTPVersion {
	switch protocol {
	case message.HTTP10:
		return datav3.HTTPAccessLogEntry_HTTP10
	case message.HTTP11:
		return datav3.HTTPAccessLogEntry_HTTP11
	case message.HTTP2:
		return datav3.HTTPAccessLogEntry_HTTP2
	case message.HTTP3:
		return datav3.HTTPAccessLogEntry_HTTP3
	}
	return datav3.HTTPAccessLogEntry_PROTOCOL_UNSPECIFIED
}

func (in Input) commonProperties(extra ExtraFields) *datav3.AccessLogCommon {
	info := in.Info
	common := &datav3.AccessLogCommon{
		AccessLogType:                  in.Occasion(),
		DownstreamRemoteAddress:        clientAddress(in).proto(),
		DownstreamDirectRemoteAddress:  socketPeerAddress(in).proto(),
		DownstreamLocalAddress:         listenerAddress(in).proto(),
		UpstreamRemoteAddress:          upstreamAddress(in).proto(),
		UpstreamLocalAddress:           fromNet(info.Upstream.LocalAddr).proto(),
		UpstreamCluster:                protopart.Text(info.Upstream.Cluster),
		UpstreamTransportFailureReason: protopart.Text(info.Upstream.TransportFailure),
		UpstreamRequestAttemptCount:    uint32(info.Upstream.Attempts),
		StartTime:                      timestamppb.New(info.Start),
		Duration:                       durationpb.New(in.Duration()),
		ResponseFlags:                  responseFlags(info.Flags),
		TlsProperties:                  tlsProperties(info.Conn),
		StreamId:                       in.entryText(requestHeader(in, "x-request-id")),
		ConnectionTerminationDetails:   in.entryText(terminationDetails(in)),
	}
	if answered := info.Upstream.Answered; !answered.IsZero() {
		common.TimeToFirstUpstreamRxByte = durationpb.New(answered.Sub(info.Start))
	}
	if in.Response != nil {
		common.TimeToLastDownstreamTxByte = common.Duration
	}
	if info.Route != nil {
		common.RouteName = info.Route.Name()
	}
	if len(info.Metadata) > 0 {
		common.Metadata = &corev3.Metadata{FilterMetadata: info.Metadata}
	}
	common.IntermediateLogEntry = slices.Contains([]datav3.AccessLogType{
		datav3.AccessLogType_TcpPeriodic, datav3.AccessLogType_DownstreamPeriodic, datav3.AccessLogType_UpstreamPeriodic, datav3.AccessLogType_UdpPeriodic,
	}, common.AccessLogType)
	if len(extra.Tags) > 0 {
		common.CustomTags = maps.Collect(extra.Tags.All(in))
	}
	for key, text := range in.States(extra.StateKeys) {
		if common.FilterStateObjects == nil {
			common.FilterStateObjects = make(map[string]*anypb.Any)
		}
		common.FilterStateObjects[key] = compile.Pack(wrapperspb.String(text))
	}
	return common
}

func (a address) proto() *corev3.Address {
	switch {
	case a.ip.IsValid():
		return protopart.SocketAddress(a.ip.Addr().String(), uint32(a.ip.Port()))
	case a.name != "":
		return &corev3.Address{Address: &corev3.Address_Pipe{Pipe: &corev3.Pipe{Path: protopart.Text(a.name)}}}
	}
	return nil
}

func responseFlags(flags message.Flags) *datav3.ResponseFlags {
	if flags == 0 {
		return nil
	}
	has := func(flag message.Flags) bool { return flags&flag != 0 }
	var unauthorized *datav3.ResponseFlags_Unauthorized
	if has(message.UnauthorizedExternalService) {
		unauthorized = &datav3.ResponseFlags_Unauthorized{Reason: datav3.ResponseFlags_Unauthorized_EXTERNAL_SERVICE}
	}
	return &datav3.ResponseFlags{
		UnauthorizedDetails:              unauthorized,
		FailedLocalHealthcheck:           has(message.FailedLocalHealthCheck),
		DelayInjected:                    has(message.DelayInjected),
		FaultInjected:                    has(message.FaultInjected),
		RateLimited:                      has(message.RateLimited),
		RateLimitServiceError:            has(message.RateLimitServiceError),
		ResponseFromCacheFilter:          has(message.ResponseFromCache),
		OverloadManager:                  has(message.Overloaded),
		NoHealthyUpstream:                has(message.NoHealthyUpstream),
		UpstreamRequestTimeout:           has(message.UpstreamRequestTimeout),
		LocalReset:                       has(message.LocalReset),
		UpstreamRemoteReset:              has(message.UpstreamRemoteReset),
		UpstreamConnectionFailure:        has(message.UpstreamConnectionFailure),
		UpstreamConnectionTermination:    has(message.UpstreamConnectionTermination),
		UpstreamOverflow:                 has(message.UpstreamOverflow),
		NoRouteFound:                     has(message.NoRouteFound),
		DownstreamConnectionTermination:  has(message.DownstreamConnectionTermination),
		UpstreamRetryLimitExceeded:       has(message.UpstreamRetryLimitExceeded),
		StreamIdleTimeout:                has(message.StreamIdleTimeout),
		DownstreamProtocolError:          has(message.DownstreamProtocolError),
		UpstreamMaxStreamDurationReached: has(message.UpstreamMaxStreamDuration),
		DurationTimeout:                  has(message.DurationTimeout),
		UpstreamProtocolError:            has(message.UpstreamProtocolError),
		NoClusterFound:                   has(message.NoClusterFound),
		DnsResolutionFailure:             has(message.DNSResolutionFailed),
		DownstreamRemoteReset:            has(message.DownstreamRemoteReset),
		InvalidEnvoyRequestHeaders:       has(message.InvalidEnvoyRequestHeaders),
		NoFilterConfigFound:              has(message.NoFilterConfigFound),
	}
}

func tlsProperties(conn *message.Conn) *datav3.TLSProperties {
	if conn == nil || conn.TLS == nil {
		return nil
	}
	return &datav3.TLSProperties{
		// Both number the versions in order.
		TlsVersion:                 datav3.TLSProperties_TLSv1 + datav3.TLSProperties_TLSVersion(conn.TLS.Version-tls.VersionTLS10),
		TlsCipherSuite:             wrapperspb.UInt32(uint32(conn.TLS.CipherSuite)),
		TlsSniHostname:             protopart.Text(conn.TLS.ServerName),
		LocalCertificateProperties: certificateProperties(localCertificate(conn)),
		PeerCertificateProperties:  certificateProperties(peerCertificate(conn.TLS)),
		Ja3Fingerprint:             conn.JA3,
	}
}

func certificateProperties(cert *x509.Certificate) *datav3.TLSProperties_CertificateProperties {
	if cert == nil {
		return nil
	}
	type altName = datav3.TLSProperties_CertificateProperties_SubjectAltName
	properties := &datav3.TLSProperties_CertificateProperties{Subject: protopart.Text(tlstext.Subject(cert)), Issuer: protopart.Text(tlstext.Issuer(cert))}
	for _, uri := range cert.URIs {
		properties.SubjectAltName = append(properties.SubjectAltName,
			&altName{San: &datav3.TLSProperties_CertificateProperties_SubjectAltName_Uri{Uri: protopart.Text(uri.String())}})
	}
	for _, name := range cert.DNSNames {
		properties.SubjectAltName = append(properties.SubjectAltName,
			&altName{San: &datav3.TLSProperties_CertificateProperties_SubjectAltName_Dns{Dns: protopart.Text(name)}})
	}
	return properties
}
