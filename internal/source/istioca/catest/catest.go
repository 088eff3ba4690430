// Package catest is Istio's CA service, for tests.
package catest

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	securityv1 "istio.io/api/security/v1alpha1"

	"github.com/sendling/sendling/internal/devca"
)

// Service signs requests for as long as they ask.
type Service struct {
	securityv1.UnimplementedIstioCertificateServiceServer
	// Signer is Root, or an intermediate below it.
	Signer, Root *devca.CA
	// Identify returns the caller's SPIFFE ID, or why it has none.
	Identify func(context.Context) (string, error)
}

// Register adds the service to a server.
func (s *Service) Register(server *grpc.Server) {
	securityv1.RegisterIstioCertificateServiceServer(server, s)
}

// CreateCertificate names the caller in the certificate, whatever the request says.
func (s *Service) CreateCertificate(ctx context.Context, req *securityv1.IstioCertificateRequest) (*securityv1.IstioCertificateResponse, error) {
	id, err := s.Identify(ctx)
	if err != nil {
		return nil, status.Error(codes.Unauthenticated, err.Error())
	}
	block, _ := pem.Decode([]byte(req.GetCsr()))
	if block == nil || req.GetMetadata() != nil {
		return nil, status.Error(codes.InvalidArgument, "the request is not PEM, or asks to impersonate")
	}
	csr, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil || csr.CheckSignature() != nil {
		return nil, status.Error(codes.InvalidArgument, "the request is not signed by its key")
	}
	notAfter := time.Now().Add(time.Duration(req.GetValidityDuration()) * time.Second)
	chain, err := s.Signer.Sign(devca.Subject{URIs: []string{id}, NotAfter: notAfter}, csr.PublicKey)
	reply := new(securityv1.IstioCertificateResponse)
	for block, rest := pem.Decode(chain); block != nil; block, rest = pem.Decode(rest) {
		reply.CertChain = append(reply.CertChain, string(pem.EncodeToMemory(block)))
	}
	reply.CertChain = append(reply.CertChain, string(s.Root.PEM()))
	return reply, err
}
