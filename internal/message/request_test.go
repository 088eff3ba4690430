package message

import (
	"testing"

	"google.golang.org/protobuf/types/known/structpb"
)

// namedRoute is its own route table.
type namedRoute string

func (r namedRoute) Match(*Request) Route                { return r }
func (r namedRoute) Name() string                        { return string(r) }
func (namedRoute) Metadata() map[string]*structpb.Struct { return nil }
func (namedRoute) VirtualHostName() string               { return "" }
func (namedRoute) FilterConfig(string) FilterConfig      { return nil }
func (namedRoute) FilterDisabled(string) (_, _ bool)     { return false, false }

func TestACredentialDoesNotFollowARequestToAnotherRoute(t *testing.T) {
	for next, wantKept := range map[namedRoute]bool{"billing": true, "elsewhere": false} {
		req := newTestRequest()
		req.Header.Add("accept", "*/*")
		req.Header.AddField(Field{Name: "authorization", Value: "secret", Secrecy: Credential})
		req.Info.Route, req.Info.Routes = namedRoute("billing"), next
		req.Reroute()
		if kept := req.Header.Has("authorization"); kept != wantKept || !req.Header.Has("accept") {
			t.Errorf("headers on the route %q = %v", next, req.Header.Fields())
		}
	}
}

func TestLocalReplyToAGRPCCall(t *testing.T) {
	for contentType, want := range map[string]string{"application/grpc+proto": "16 100%25%0A", "application/grpc-web": " "} {
		req := newTestRequest()
		req.Header.Add("content-type", contentType)
		resp := LocalReply(req, 401, "100%\n", "why")
		if got := resp.Header.Get("grpc-status") + " " + resp.Header.Get("grpc-message"); got != want || (resp.Body == nil) != (resp.Status == 200) {
			t.Errorf("%s got %d %q, want %q", contentType, resp.Status, got, want)
		}
	}
}
