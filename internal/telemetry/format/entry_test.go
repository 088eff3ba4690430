package format_test

import (
	"crypto/tls"
	"maps"
	"net"
	"testing"
	"time"

	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/accesslog/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

func TestHTTPEntryIsRedactedAndEncodable(t *testing.T) {
	info := &message.Info{Start: time.Unix(1, 0)}
	req := &message.Request{Method: "PUT", Path: "/a?access_token=secret&jwt=secret&b=\xff", Info: info}
	req.Header.Add("authorization", "secret")
	req.Header.Add("x-jwt", "secret")
	req.Header.AddField(message.Field{Name: "x-key", Value: "secret", Secrecy: message.Credential})
	req.Header.Add("x-plain", "a")
	req.Header.Add("x-plain", "b")
	trailer := &message.Header{}
	trailer.Add("grpc-status", "5")
	in := format.Input{
		Request: req, Response: &message.Response{Status: 200}, Trailer: trailer, Info: info,
		Tokens: &format.TokenPlaces{Headers: []string{"x-jwt"}, Params: []string{"jwt"}},
	}
	entry := in.HTTPEntry(format.ExtraFields{
		RequestHeaders: []string{"authorization", "x-jwt", "x-key", "x-plain", "absent"}, ResponseTrailers: []string{"grpc-status"},
	})

	const hidden = message.Redacted
	if got, want := entry.GetRequest().GetPath(), "/a?access_token="+hidden+"&jwt="+hidden+"&b=!"; got != want {
		t.Errorf("path = %q, want %q", got, want)
	}
	want := map[string]string{"authorization": hidden, "x-jwt": hidden, "x-key": hidden, "x-plain": "a,b"}
	if got := entry.GetRequest().GetRequestHeaders(); !maps.Equal(got, want) {
		t.Errorf("headers = %v, want %v", got, want)
	}
	if got := entry.GetResponse().GetResponseTrailers()["grpc-status"]; got != "5" {
		t.Errorf("trailer = %q, want 5", got)
	}
	if _, err := proto.Marshal(entry); err != nil {
		t.Error(err)
	}
}

func TestTCPEntryHasTLSAndEveryFlag(t *testing.T) {
	end, other := net.Pipe()
	defer other.Close()
	info := &message.Info{Conn: &message.Conn{Conn: end, TLS: &tls.ConnectionState{Version: tls.VersionTLS13, ServerName: "a.test"}}}
	got := format.Input{Info: info}.TCPEntry(format.ExtraFields{}).GetCommonProperties().GetTlsProperties()
	if got.GetTlsVersion() != datav3.TLSProperties_TLSv1_3 || got.GetTlsSniHostname() != "a.test" {
		t.Errorf("TLS properties = %v", got)
	}
	for info.Flags = 1; info.Flags.String() != ""; info.Flags <<= 1 {
		if info.Flags&(message.DropOverload|message.UnconditionalDropOverload) != 0 {
			continue // The message has no field for these.
		}
		if flags := (format.Input{Info: info}).TCPEntry(format.ExtraFields{}).GetCommonProperties().GetResponseFlags(); proto.Size(flags) == 0 {
			t.Errorf("flag %s is not in the entry", info.Flags)
		}
	}
}
