package grpcconn

import (
	"io"
	"net/url"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/message"
)

// statusIn returns the status that ends a call: io.EOF for OK.
func statusIn(header *message.Header) error {
	code, err := strconv.ParseUint(header.Get("grpc-status"), 10, 32)
	if err != nil {
		return status.Error(codes.Internal, "the response ended without a valid grpc-status")
	}
	if codes.Code(code) == codes.OK {
		return io.EOF
	}
	text := header.Get("grpc-message")
	if decoded, err := url.PathUnescape(text); err == nil {
		text = decoded
	}
	return status.Error(codes.Code(code), text)
}

// Redact returns a call's error without the given header values, since a server may quote
// a token that it refuses: whole, cut short, or without a prefix that runs into it.
func Redact(err error, values []string) error {
	if err == nil || err == io.EOF || len(values) == 0 { //nolint:errorlint // only io.EOF itself is a good end
		return err
	}
	// Anything shorter guards nothing, and would match ordinary words.
	const pieceSize = 8
	pieces := make(map[string]bool)
	for word := range strings.FieldsSeq(strings.Join(values, " ")) {
		for i := pieceSize; i <= len(word); i++ {
			pieces[word[i-pieceSize:i]] = true
		}
	}
	ended, _ := status.FromError(err)
	text, hiddenUntil := ended.Message(), -1
	var clean strings.Builder
	for i := range len(text) {
		if pieces[text[i:min(i+pieceSize, len(text))]] {
			if i > hiddenUntil {
				clean.WriteString(message.Redacted)
			}
			hiddenUntil = i + pieceSize
		} else if i >= hiddenUntil {
			clean.WriteByte(text[i])
		}
	}
	if hiddenUntil < 0 {
		return err
	}
	return status.Error(ended.Code(), clean.String())
}

func secretsIn(header *message.Header) (values []string) {
	for _, field := range header.Fields() {
		if field.Secrecy == message.NeverIndexed || field.Secrecy == message.Credential {
			values = append(values, field.Value)
		}
	}
	return values
}

// checkIsGRPC refuses an answer from something other than a gRPC server, such as a proxy's error page.
func checkIsGRPC(resp *message.Response) error {
	contentType := resp.Header.Get("content-type")
	if resp.Status == 200 && strings.HasPrefix(contentType, "application/grpc") {
		return nil
	}
	return status.Errorf(codes.Code(message.GRPCStatusFor(resp.Status)),
		"the answer is HTTP status %d with content type '%s'; check that the cluster leads to a gRPC server", resp.Status, contentType)
}

func notHTTP2(cluster string) error {
	return status.Errorf(codes.Unavailable, "cluster '%s' speaks HTTP/1.1 and gRPC needs HTTP/2; "+
		"in its typed_extension_protocol_options, give envoy.extensions.upstreams.http.v3.HttpProtocolOptions "+
		"explicit_http_config: {http2_protocol_options: {}}", cluster)
}

func toMetadata(header *message.Header) metadata.MD {
	md := make(metadata.MD, header.Len())
	for _, field := range header.Fields() {
		md.Append(field.Name, field.Value)
	}
	return md
}
