package upstreamcodec_test

import (
	"testing"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/filters/http/upstreamcodec"
	"github.com/sendling/sendling/internal/message"
)

func TestChainEndsAtTheEndpoint(t *testing.T) {
	resource := compiletest.NewResource(t)
	filter := compiletest.Parse(t, &hcmv3.HttpFilter{},
		`name: "codec" typed_config { [type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec] {} }`)
	chain := extension.NewRegistry(upstreamcodec.Extension()).
		CompileUpstreamChain(extension.Context{Scope: resource.Scope(), Services: &extension.Services{}}, []*hcmv3.HttpFilter{filter})
	compiletest.Start(t, resource)

	req, want := message.NewRequest(t.Context(), "GET", "example.test", "/"), message.NewResponse(200)
	req.Endpoint = message.HandlerFunc(func(*message.Request) (*message.Response, error) { return want, nil })
	if got, err := chain.RoundTrip(req); got != want || err != nil {
		t.Errorf("got %v, %v, want the endpoint's response", got, err)
	}
}
