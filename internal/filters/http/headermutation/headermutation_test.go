package headermutation

import (
	"testing"

	mutationv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/header_mutation/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
)

func TestTrailersThatAreReadAheadDoNotTouchTheLiveRequest(t *testing.T) {
	f := &filter{own: compileMutations(compiletest.NewResource(t).Scope(), compiletest.Parse(t, new(mutationv3.Mutations),
		`response_trailers_mutations {append {header {key: "x-note" value: "%RESPONSE_CODE% %DYNAMIC_METADATA(notes:a)%"}}}`))}
	upstream := message.HandlerFunc(func(*message.Request) (*message.Response, error) {
		resp := message.NewResponse(200)
		resp.Body = bodyedit.EditTrailer(message.BytesBody(nil), func(trailer *message.Header) { trailer.Add("x-sum", "1") })
		return resp, nil
	})
	for readAhead, want := range map[bool]string{false: "200 later", true: "200 earlier"} {
		req := message.NewRequest(t.Context(), "GET", "a", "/")
		if readAhead {
			bodyedit.AnnounceReadAhead(req.Info)
		}
		req.Info.SetMetadata("notes", "a", structpb.NewStringValue("earlier"))
		resp, err := f.RoundTrip(req, upstream)
		if err != nil {
			t.Fatal(err)
		}
		req.Info.SetMetadata("notes", "a", structpb.NewStringValue("later"))
		if _, err := bodyedit.Collect(resp.Body, 1); err != nil || resp.Body.Trailer().Get("x-note") != want {
			t.Errorf("the trailers are %v and the error is %v, want %q", resp.Body.Trailer(), err, want)
		}
	}
}
