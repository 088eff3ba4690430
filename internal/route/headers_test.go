package route_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/sendling/sendling/internal/message"
)

func addition(side, key, value, fields string) string {
	return fmt.Sprintf(`%s_headers_to_add { header { key: %q value: %q } %s }`, side, key, value, fields)
}

func TestHeaderEdits(t *testing.T) {
	add := func(key, value, fields string) string { return addition("request", key, value, fields) }
	const overwrite = "append_action: OVERWRITE_IF_EXISTS_OR_ADD"
	type list = []string
	tests := []struct {
		name, edits string
		sent, want  list
	}{
		{"appends", add("A", " 2 ", ""), list{"a: 1"}, list{"a: 1", "a: 2"}},
		{"appends within the line", add("user-agent", "2", ""), list{"user-agent: 1"}, list{"user-agent: 1,2"}},
		{"overwrites", add("a", "3", overwrite), list{"a: 1", "a: 2"}, list{"a: 3"}},
		{"append: false", add("a", "2", "append {}"), list{"a: 1"}, list{"a: 2"}},
		{"if absent", add("a", "2", "append_action: ADD_IF_ABSENT") + add("b", "2", "append_action: ADD_IF_ABSENT"), list{"a: 1"}, list{"a: 1", "b: 2"}},
		{"if present", add("a", "2", "append_action: OVERWRITE_IF_EXISTS") + add("b", "2", "append_action: OVERWRITE_IF_EXISTS"), list{"a: 1"}, list{"a: 2"}},
		{"skips an empty value", add("a", "%REQ(absent)%", overwrite), list{"a: 1"}, list{"a: 1"}},
		{"keeps an empty value", add("a", "", "keep_empty_value: true"), nil, list{"a: "}},
		{"removes first", add("a", "2", "") + `request_headers_to_remove: "A"`, list{"a: 1"}, list{"a: 2"}},
		{"overwrites before it appends", add("a", "2", "") + add("a", "3", overwrite), list{"a: 1"}, list{"a: 3", "a: 2"}},
		{"values see the old headers", add("a", "2", overwrite) + add("b", "%REQ(a)% 100%%", ""), list{"a: 1"}, list{"a: 2", "b: 1 100%"}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			req := newRequest("/", tt.sent...)
			mustMatch(t, newTable(t, tt.edits+toCluster("")), req).Forwarding().EditRequest(req, true)
			if got := lines(&req.Header); !slices.Equal(got, tt.want) {
				t.Errorf("headers = %q, want %q", got, tt.want)
			}
		})
	}
}

func TestOrderOfLevels(t *testing.T) {
	mark := func(level string) string {
		return addition("request", "a", level, "") + addition("response", "a", level, "")
	}
	config := mark("config") + anyHost(mark("host")+`routes { match { prefix: "/" }`+mark("route")+
		`route { weighted_clusters { clusters { name: "c" weight { value: 1 }`+mark("cluster")+`} } } }`)
	for option, want := range map[string]string{
		"": "cluster,route,host,config",
		"most_specific_header_mutations_wins: true": "cluster,config,host,route",
	} {
		req, resp := newRequest("/"), message.NewResponse(200)
		entry := mustMatch(t, newTable(t, config+option), req)
		entry.Forwarding().EditRequest(req, true)
		entry.EditResponse(req, resp)
		for _, header := range []*message.Header{&req.Header, &resp.Header} {
			if got, _ := header.Joined("a"); got != want {
				t.Errorf("%q: order = %s, want %s", option, got, want)
			}
		}
	}
}

func TestCredentialsStayMarkedAndNeverReachTheClient(t *testing.T) {
	table := newTable(t, addition("request", "x-copy", "%REQ(authorization)%", "")+addition("request", "authorization", "more", "")+
		addition("response", "x-leak", "got %REQ(x-copy)%", "keep_empty_value: true")+addition("response", "x-fine", "%REQ(:path)%", "")+toCluster(""))
	req, resp := newRequest("/"), message.NewResponse(200)
	req.Header.AddField(message.Field{Name: "authorization", Value: "token", Secrecy: message.Credential})
	entry := mustMatch(t, table, req)
	entry.Forwarding().EditRequest(req, true)
	entry.EditResponse(req, resp)
	want := []message.Field{
		{Name: "x-copy", Value: "token", Secrecy: message.Credential},
		{Name: "authorization", Value: "token,more", Secrecy: message.Credential},
	}
	if got := req.Header.Fields(); !slices.Equal(got, want) {
		t.Errorf("request headers = %v, want %v", got, want)
	}
	if got := lines(&resp.Header); !slices.Equal(got, []string{"x-fine: /"}) {
		t.Errorf("response headers = %q", got)
	}
}

func TestContentTypeOfLocalReplies(t *testing.T) {
	json := addition("response", "content-type", "application/json", "")
	for _, tt := range []struct{ edits, requestType, want string }{
		{json, "text/html", "application/json"},
		{json, "application/grpc", "application/grpc"},
		{addition("response", "a", "1", ""), "text/html", "text/plain"},
	} {
		req := newRequest("/", "content-type: "+tt.requestType)
		resp := message.LocalReply(req, 200, "{}", "")
		mustMatch(t, newTable(t, tt.edits+toCluster("")), req).EditResponse(req, resp)
		if got, _ := resp.Header.Joined("content-type"); got != tt.want {
			t.Errorf("%+v: content type = %q", tt, got)
		}
	}
}
