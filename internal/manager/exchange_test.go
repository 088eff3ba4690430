package manager

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

func TestRequestTimeoutEndsWithTheRequest(t *testing.T) {
	for name, tt := range map[string]struct {
		arrived, read bool
		want          error
	}{
		"still arriving":     {want: message.RequestTimeout},
		"read":               {read: true},
		"arrived but unread": {arrived: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			slowUpstream := message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
				if tt.read {
					_, _ = message.ReadAll(req.Body, 1)
				}
				time.Sleep(time.Minute)
				return nil, req.Err()
			})
			c := connection{Manager: &Manager{requestTimeout: time.Second, routes: &route.Table{}, chain: slowUpstream}}
			req := message.NewRequest(t.Context(), "POST", "a", "/")
			req.Body = message.BytesBody([]byte("a"))
			req.Info.RequestEnded.Store(tt.arrived)
			if _, err := c.handle(req); !errors.Is(err, tt.want) {
				t.Errorf("%s: ended with %v, want %v", name, err, tt.want)
			}
		})
	}
}

func TestResponseHeaderLimitBelongsToTheCluster(t *testing.T) {
	resource := compiletest.NewResource(t)
	compileOptions(resource.Scope(), compiletest.Parse(t, &hcmv3.HttpConnectionManager{}, "common_http_protocol_options { max_response_headers_kb { value: 96 } }"))
	compiletest.WantProblem(t, resource, "only to upstreams' responses")
}
