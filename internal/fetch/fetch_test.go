package fetch_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/fetch"
	"github.com/sendling/sendling/internal/fetch/fetchtest"
	"github.com/sendling/sendling/internal/message"
)

func compileURI(t *testing.T, clusters fetch.Clusters, uri string, timeout time.Duration) (fetch.Endpoint, *compile.Resource) {
	resource := compiletest.NewResource(t)
	return fetch.Compile(resource.Scope(), clusters, &corev3.HttpUri{
		Uri: uri, HttpUpstreamType: &corev3.HttpUri_Cluster{Cluster: "idp"}, Timeout: durationpb.New(timeout),
	}), resource
}

func TestRequestFollowsURI(t *testing.T) {
	for _, tt := range []struct{ uri, sent, shown string }{
		{"https://idp.test/keys?appid=a%2Fb", "https idp.test /keys?appid=a%2Fb", "https://idp.test/keys"},
		{"http://idp.test:8080", "http idp.test:8080 /", "http://idp.test:8080/"},
		{"idp.test:8080/token?next=https://x", " idp.test:8080 /token?next=https://x", "idp.test:8080/token"},
	} {
		clusters := fetchtest.Clusters{"idp": func(req *message.Request) (*message.Response, error) {
			return fetchtest.Reply(200, req.Scheme+" "+req.Authority+" "+req.Path)
		}}
		endpoint, resource := compileURI(t, clusters, tt.uri, 0)
		compiletest.Start(t, resource)
		reply, err := endpoint.Call(t.Context(), clusters, "GET", nil, nil)
		if err != nil || string(reply.Body) != tt.sent || endpoint.String() != tt.shown {
			t.Errorf("%s: sent %q, shown as %q, error %v; want %q, %q", tt.uri, reply.Body, endpoint, err, tt.sent, tt.shown)
		}
	}
}

func TestBadURI(t *testing.T) {
	for uri, want := range map[string]string{
		"/keys":                   "not a valid URI",
		"https://idp.test/?a=b c": "not a valid URI",
		"https://idp.test/\n":     "not a valid URI",
		"ftp://idp.test/":         "neither http nor https",
		"https://me:pw@idp.test/": "password",
		"https://idp.test/":       `cluster "idp" is not defined`,
	} {
		_, resource := compileURI(t, fetchtest.Clusters{}, uri, time.Second)
		compiletest.WantProblem(t, resource, want)
	}
}

func TestCallIsBounded(t *testing.T) {
	for configured, want := range map[time.Duration]time.Duration{3 * time.Second: 3 * time.Second, 0: time.Minute} {
		synctest.Test(t, func(t *testing.T) {
			clusters := fetchtest.Clusters{"idp": func(req *message.Request) (*message.Response, error) {
				return nil, fetchtest.Delay(req, time.Hour)
			}}
			endpoint, _ := compileURI(t, clusters, "https://idp.test/", configured)
			start := time.Now()
			_, err := endpoint.Call(t.Context(), clusters, "GET", nil, nil)
			if took := time.Since(start); took != want || err == nil || !strings.Contains(err.Error(), "within "+want.String()) {
				t.Errorf("failed after %v with %v, want a timeout after %v", took, err, want)
			}
		})
	}
	clusters := fetchtest.Clusters{"idp": func(*message.Request) (*message.Response, error) {
		return fetchtest.Reply(200, strings.Repeat("x", 1<<20+1))
	}}
	endpoint, _ := compileURI(t, clusters, "https://idp.test/", 0)
	if _, err := endpoint.Call(t.Context(), clusters, "GET", nil, nil); !errors.Is(err, message.ErrBodyTooLarge) {
		t.Errorf("error = %v, want the reply refused for its size", err)
	}
}

func TestLocalReplyIsNotBlamedOnTheEndpoint(t *testing.T) {
	clusters := fetchtest.Clusters{"idp": func(req *message.Request) (*message.Response, error) {
		return message.LocalReply(req, 401, "", "failed_to_inject_credential"), nil
	}}
	endpoint, _ := compileURI(t, clusters, "https://idp.test/", 0)
	const want = `cluster "idp": one of its upstream filters refused the call with status 401 (failed_to_inject_credential)`
	if _, err := endpoint.Call(t.Context(), clusters, "GET", nil, nil); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("error = %v, want %q", err, want)
	}
}

func TestATimeoutSaysWhatWasAwaited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clusters := fetchtest.Clusters{"idp": func(req *message.Request) (*message.Response, error) {
			<-req.Context().Done()
			return nil, fmt.Errorf("waiting for CDS: %w", context.Cause(req.Context()))
		}}
		endpoint, _ := compileURI(t, clusters, "https://idp.test/", time.Second)
		if _, err := endpoint.Call(t.Context(), clusters, "GET", nil, nil); !strings.Contains(fmt.Sprint(err), "within 1s: waiting for CDS") {
			t.Errorf("the call ended in %v", err)
		}
	})
}
