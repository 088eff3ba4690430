package e2e

import (
	"strings"
	"testing"
)

func TestProxyProtocolWithinInternalUpstream(t *testing.T) {
	t.Parallel()
	config := func(location string) string {
		inner := strings.Replace(proxyProtoReporter("inner", []string{proxyProtoFilter(proxyProtoRules, "tlv_location: "+location)}),
			"address: "+socketAddress("127.0.0.1:0"), "internal_listener: {}", 1)
		socket := extension("internal", "transport_sockets.internal_upstream.v3.InternalUpstreamTransport",
			"passthrough_metadata: [{kind: {cluster: {}}, name: mine}]", proxyProtoSocket("version: V2, added_tlvs: [{type: 5, value: YWRkZWQ=}]", ""))
		return listenersBootstrap([]string{frontListener("in", "inner"), inner},
			"{metadata: {filter_metadata: {mine: {raw: passed}}}, transport_socket: "+socket+", "+clusterWithin("inner", "")[1:])
	}
	p := startProxy(t, config("DYNAMIC_METADATA"))
	conn := dialRaw(t, p.address("in"))
	wantHeaders(t, conn.ask().header, "x-ends", conn.LocalAddr().String()+" "+p.address("in"), "x-tlvs", "added passed")

	refusal, code := validate(t, "envoy.yaml", config("FILTER_STATE"))
	wantEqual(t, "the exit code with the other location", code, 1)
	wantContains(t, "the refusal", refusal, "tlv_location")
}
