package credentialinjector

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

const (
	payloadHeader = "x-amz-content-sha256"

	unsignedPayload = "UNSIGNED-PAYLOAD"
	unsignedChunks  = "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
	// signedChunks starts the name of each kind of body whose chunks carry the client's own signatures.
	signedChunks = "STREAMING-AWS4-"
)

// settlePayload sets payloadHeader to what the signature is to say of the body.
func (f *awsForm) settlePayload(req *message.Request) (*message.Response, error) {
	claimed, _ := req.Header.Joined(payloadHeader)
	switch {
	case strings.HasPrefix(claimed, signedChunks):
		return cannotSign(req, 400, "each chunk of its body is signed with the client's own key. Turn chunked signing off in the client."), nil
	case !f.isS3():
		return hashBody(req)
	case claimed != "" && claimed != unsignedPayload && claimed != unsignedChunks && !isHash(claimed):
		return cannotSign(req, 400, payloadHeader+" must be a SHA-256 hash in hex, "+unsignedPayload+" or "+unsignedChunks+"."), nil
	}
	req.Header.Set(payloadHeader, cmp.Or(claimed, unsignedPayload))
	return nil, nil
}

func isHash(text string) bool {
	sum, err := hex.DecodeString(text)
	return err == nil && len(sum) == sha256.Size
}

func hashBody(req *message.Request) (*message.Response, error) {
	var data []byte
	if req.Body != nil && !req.IsTunnel() {
		var err error
		switch data, err = bufferBody(req); {
		case errors.Is(err, message.ErrBodyTooLarge):
			return cannotSign(req, 413, fmt.Sprintf("its body must be held to be hashed, and is over the limit of %d bytes. "+
				"Send less, or raise the listener's per_connection_buffer_limit_bytes.", req.Info.BufferLimit)), nil
		case err != nil:
			return nil, err
		}
	}
	sum := sha256.Sum256(data)
	req.Header.Set(payloadHeader, hex.EncodeToString(sum[:]))
	return nil, nil
}

// bufferBody reads req's body, and leaves req with one that gives the same again.
func bufferBody(req *message.Request) ([]byte, error) {
	limit := int64(req.Info.BufferLimit)
	if req.ContentLength > limit {
		return nil, message.ErrBodyTooLarge
	}
	if req.Header.HasToken("expect", "100-continue") && req.Interim != nil {
		// The upstream cannot be asked before the body has been read.
		req.Header.Del("expect")
		req.Interim(100, &message.Header{})
	}
	data, err := message.ReadAll(req.Body, limit)
	if err != nil {
		return nil, err
	}
	buffered := bufferedBody{Body: message.BytesBody(data)}
	if trailer := req.Body.Trailer(); trailer != nil {
		buffered.trailer = new(trailer.Clone())
	}
	req.Body, req.ContentLength = buffered, int64(len(data))
	return data, nil
}

// bufferedBody keeps nothing of the client's stream, which may be over before it has been sent.
type bufferedBody struct {
	message.Body
	trailer *message.Header
}

func (b bufferedBody) Trailer() *message.Header { return b.trailer }
