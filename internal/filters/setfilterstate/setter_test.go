package setfilterstate

import (
	"slices"
	"testing"

	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/set_filter_state/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

const localIP = "envoy.filters.listener.original_dst.local_ip"

func compileValues(t *testing.T, values ...string) (setters, *compile.Resource) {
	var text string
	for _, value := range values {
		text += "on_request_headers {" + value + "}"
	}
	resource := compiletest.NewResource(t)
	return compileSetters(resource.Scope(), compiletest.Parse(t, &httpv3.Config{}, text).GetOnRequestHeaders()), resource
}

func ownKey(key, template string) string {
	return `object_key: "` + key + `" factory_key: "envoy.string" format_string { text_format: "` + template + `" }`
}

func TestSetting(t *testing.T) {
	all, resource := compileValues(t,
		`object_key: "`+localIP+`" format_string { text_format: "%REQ(:AUTHORITY)%" } shared_with_upstream: ONCE`,
		`object_key: "`+localIP+`" format_string { text_format: "no.address:80" }`,
		ownKey("fixed", "first")+" read_only: true",
		ownKey("fixed", "second"),
		ownKey("inherited", "%FILTER_STATE(inherited:PLAIN)% %FILTER_STATE(fixed:PLAIN)% %REQ(absent)%")+" shared_with_upstream: TRANSITIVE",
		ownKey("token", "%REQ(authorization)%"),
		`object_key: "envoy.string" format_string { text_format: "%REQ(absent)%" omit_empty_values: true } skip_if_empty: true`,
	)
	compiletest.Start(t, resource)
	ofConn := message.State{{Key: "inherited", Value: "old"}}
	req := &message.Request{Authority: "10.0.0.1:80", Info: &message.Info{State: ofConn}}
	req.Header.Add("authorization", "Bearer x")
	all.apply(format.Input{Request: req, Info: req.Info})

	want := message.State{
		{Key: localIP, Value: "10.0.0.1:80", Sharing: message.SharedOnce},
		{Key: "fixed", Value: "first", ReadOnly: true},
		{Key: "inherited", Value: "old first -", Sharing: message.SharedTransitively},
		{Key: "token", Value: "Bearer x", Secret: true},
	}
	if !slices.Equal(req.Info.State, want) || ofConn[0].Value != "old" {
		t.Errorf("state = %v, want %v; the connection's = %v", req.Info.State, want, ofConn)
	}
}

func TestRefusals(t *testing.T) {
	for value, want := range map[string]string{
		`object_key: "envoy.tcp_proxy.cluster"`:                       "nothing here would act on it",
		ownKey("envoy.network.upstream_server_name", "a"):             "nothing here would act on it",
		ownKey(localIP, "10.0.0.1:80"):                                "holds an address",
		ownKey(message.DynamicPortKey, "80"):                          "holds a port",
		`object_key: "mine"`:                                          `no factory named "mine"`,
		`object_key: "envoy.string" format_string { json_format {} }`: "only text",
	} {
		_, resource := compileValues(t, value)
		compiletest.WantProblem(t, resource, want)
	}
}
